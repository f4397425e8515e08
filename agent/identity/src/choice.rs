//! Decides whether `init` goes on with the identity that the machine has.

use model::profile::{AuthMethod, MachineIdentity, Profile};
use model::{Problem, Result};

/// What the user has said about an identity that is already there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Unstated,
    /// This is the same machine, although its machine ID has changed.
    Keep,
    New,
}

/// The machine's latest SSM registration.
pub struct Registered<'a> {
    pub name: &'a str,
    pub owner: &'a MachineIdentity,
    /// It was made with the activation that is configured now.
    pub same_activation: bool,
}

pub enum Wanted<'a> {
    Ssm(Option<Registered<'a>>),
    Named(&'a str),
}

/// Gives the node's name, or `None` if the machine has to register for one.
pub fn choose<'a>(
    intent: Intent,
    wanted: &Wanted<'a>,
    joined: Option<&'a Profile>,
    machine: &MachineIdentity,
) -> Result<Option<&'a str>> {
    let old = joined.map(|profile| profile.node_name.as_str());
    if intent == Intent::New {
        // A registration that never got as far as joining is still new, and costs no further slot.
        let unused = |latest: &&Registered<'a>| {
            latest.owner.differs(machine).is_none()
                && latest.same_activation
                && Some(latest.name) != old
        };
        return Ok(match wanted {
            Wanted::Named(name) => Some(name),
            Wanted::Ssm(latest) => latest.as_ref().filter(unused).map(|latest| latest.name),
        });
    }
    let (name, owner) = match (wanted, joined) {
        (Wanted::Named(name), _) => (Some(*name), joined.map(|profile| &profile.owner)),
        (Wanted::Ssm(_), Some(profile)) => {
            (if profile.auth_method.is_ssm() { old } else { None }, Some(&profile.owner))
        }
        (Wanted::Ssm(latest), None) => {
            (latest.as_ref().map(|latest| latest.name), latest.as_ref().map(|latest| latest.owner))
        }
    };
    if intent != Intent::Keep
        && let Some(owner) = owner
    {
        same_machine(old.or(name).unwrap_or_default(), owner, machine)?;
    }
    match old.filter(|&old| name != Some(old)) {
        None => Ok(name),
        Some(old) => Err(Problem::new(
            format!("cannot change the identity of the node {old}"),
            format!(
                "the configuration would make it {}, and kubelet would delete the old node's pods",
                name.unwrap_or("a new SSM instance")
            ),
            "Put spec.hybrid back. Or drain the node, then run `nodegraft init --new-identity`.",
        )),
    }
}

/// An installed SSM agent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AgentState {
    Absent,
    /// It has no registration, or one that nodegraft answers for.
    Free,
    /// Someone else has registered it.
    Foreign,
    /// It answers under the EC2 instance's ID, which may be the owner's only access.
    Ec2Instance,
}

/// Whether AWS's agent holds an SSM identity, and not nodegraft. An identity stays where it is, and a
/// registration that someone else has made is used but never replaced. An EC2 instance's identity is
/// neither used nor replaced.
pub fn uses_agent(
    intent: Intent,
    joined: Option<&Profile>,
    has_own_key: bool,
    agent: AgentState,
) -> bool {
    match (intent, joined) {
        (Intent::New, _) => agent == AgentState::Free,
        (_, Some(profile)) => profile.auth_method == AuthMethod::SsmAgent,
        (_, None) => matches!(agent, AgentState::Free | AgentState::Foreign) && !has_own_key,
    }
}

pub fn same_machine(node: &str, owner: &MachineIdentity, machine: &MachineIdentity) -> Result<()> {
    let Some(changed) = owner.differs(machine) else { return Ok(()) };
    Err(Problem::new(
        format!("the identity of the node {node} belongs to another machine"),
        format!("{changed} has changed since it was made, as it does on a clone"),
        "On a clone, run `nodegraft init --new-identity`. If this is the same machine, run \
         `nodegraft init --keep-identity`.",
    ))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;

    static HERE: LazyLock<MachineIdentity> = LazyLock::new(|| machine("here", Some("board")));

    fn machine(id: &str, hardware: Option<&str>) -> MachineIdentity {
        MachineIdentity {
            machine_id: id.into(),
            hardware_id: hardware.map(Into::into),
            copy_mark: None,
        }
    }

    fn joined_as(name: &str) -> Profile {
        Profile {
            format: Profile::FORMAT,
            node_name: name.into(),
            cluster: "prod".into(),
            region: "us-west-2".into(),
            owner: HERE.clone(),
            credentials_file: false,
            auth_method: AuthMethod::Ssm,
        }
    }

    fn roles_anywhere() -> AuthMethod {
        let settings = [
            "node_name",
            "region",
            "trust_anchor_arn",
            "profile_arn",
            "role_arn",
            "certificate_path",
            "private_key_path",
        ];
        AuthMethod::RolesAnywhere(
            serde_json::from_value(settings.into_iter().map(|key| (key, "")).collect()).unwrap(),
        )
    }

    fn registered(name: &'static str) -> Wanted<'static> {
        Wanted::Ssm(Some(Registered { name, owner: &HERE, same_activation: true }))
    }

    #[test]
    fn a_clone_must_say_which_machine_it_is() {
        for clone in [machine("clone", Some("board")), machine("here", Some("another"))] {
            let on_clone = |intent| choose(intent, &registered("mi-1"), None, &clone);
            assert!(on_clone(Intent::Unstated).is_err());
            assert_eq!(on_clone(Intent::Keep), Ok(Some("mi-1")));
            assert_eq!(on_clone(Intent::New), Ok(None));
        }
        assert!(same_machine("mi-1", &HERE, &machine("here", None)).is_ok());
    }

    #[test]
    fn a_joined_node_changes_its_name_only_when_told_to() {
        let joined = Profile { auth_method: roles_anywhere(), ..joined_as("old") };
        for wanted in [Wanted::Named("new"), Wanted::Ssm(None), registered("mi-1")] {
            assert!(choose(Intent::Keep, &wanted, Some(&joined), &HERE).is_err());
            assert!(choose(Intent::New, &wanted, Some(&joined), &HERE).is_ok());
        }
    }

    #[test]
    fn an_identity_stays_with_whoever_holds_it() {
        let own = joined_as("mi-1");
        let agents = Profile { auth_method: AuthMethod::SsmAgent, ..own.clone() };
        assert!(!uses_agent(Intent::Unstated, Some(&own), true, AgentState::Free));
        assert!(!uses_agent(Intent::Unstated, None, true, AgentState::Foreign));
        assert!(uses_agent(Intent::Keep, Some(&agents), false, AgentState::Absent));
        assert!(uses_agent(Intent::Unstated, None, false, AgentState::Foreign));
        assert!(!uses_agent(Intent::New, Some(&agents), false, AgentState::Foreign));
        assert!(uses_agent(Intent::New, Some(&own), true, AgentState::Free));
    }

    #[test]
    fn the_agent_of_an_ec2_instance_is_never_registered() {
        let agents = Profile { auth_method: AuthMethod::SsmAgent, ..joined_as("mi-1") };
        for intent in [Intent::Unstated, Intent::Keep, Intent::New] {
            assert!(!uses_agent(intent, None, false, AgentState::Ec2Instance));
        }
        assert!(!uses_agent(Intent::New, Some(&agents), false, AgentState::Ec2Instance));
    }

    #[test]
    fn a_replacement_that_failed_is_taken_up_again_only_on_request() {
        let joined = joined_as("mi-1");
        let spare = registered("mi-2");
        assert_eq!(choose(Intent::New, &spare, Some(&joined), &HERE), Ok(Some("mi-2")));
        assert_eq!(choose(Intent::Unstated, &spare, Some(&joined), &HERE), Ok(Some("mi-1")));
        assert_eq!(choose(Intent::New, &registered("mi-1"), Some(&joined), &HERE), Ok(None));
    }
}
