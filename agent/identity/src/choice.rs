//! Decides whether `init` goes on with the identity that the machine has.

use model::profile::Profile;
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
    pub machine_id: &'a str,
    /// The node that the machine was when it registered.
    pub replaces: Option<&'a str>,
}

pub enum Wanted<'a> {
    Ssm(Option<Registered<'a>>),
    Named(&'a str),
}

/// Gives the node's name, or `None` if the machine has to register for one.
pub fn choose<'a>(
    intent: Intent,
    wanted: &Wanted<'a>,
    joined: Option<&Profile>,
    machine_id: &str,
) -> Result<Option<&'a str>> {
    let (name, registered) = match wanted {
        Wanted::Named(name) => (Some(*name), None),
        Wanted::Ssm(_) if intent == Intent::New => (None, None),
        Wanted::Ssm(registered) => (registered.as_ref().map(|r| r.name), registered.as_ref()),
    };
    if intent == Intent::New {
        return Ok(name);
    }
    let owner = registered.map(|r| (r.name, r.machine_id));
    let owner =
        owner.or(joined.map(|profile| (profile.node_name.as_str(), profile.machine_id.as_str())));
    if let Some((node, owner)) = owner.filter(|_| intent != Intent::Keep) {
        same_machine(node, owner, machine_id)?;
    }
    let Some(old) = joined.map(|profile| profile.node_name.as_str()) else { return Ok(name) };
    // A registration made to replace this node shows that the user has asked for the change before.
    if name == Some(old) || registered.is_some_and(|r| r.replaces == Some(old)) {
        return Ok(name);
    }
    Err(Problem::new(
        format!("cannot change the identity of the node {old}"),
        format!(
            "the configuration would make it {}, and kubelet would delete the old node's pods",
            name.unwrap_or("a new SSM instance")
        ),
        "Put spec.hybrid back. Or drain the node, then run `nodegraft init --new-identity`.",
    ))
}

pub fn same_machine(node: &str, owner: &str, machine_id: &str) -> Result<()> {
    if owner == machine_id {
        return Ok(());
    }
    Err(Problem::new(
        format!("the identity of the node {node} belongs to another machine"),
        "/etc/machine-id has changed since it was made, as it does in a cloned image",
        "On a clone, run `nodegraft init --new-identity`. If this is the same machine, run \
         `nodegraft init --keep-identity`.",
    ))
}

#[cfg(test)]
mod tests {
    use model::profile::Login;

    use super::*;

    fn joined_as(name: &str) -> Profile {
        Profile {
            format: Profile::FORMAT,
            node_name: name.into(),
            cluster: "prod".into(),
            region: "us-west-2".into(),
            machine_id: "here".into(),
            credentials_file: false,
            login: Login::Ssm,
        }
    }

    fn registered(name: &'static str, replaces: Option<&'static str>) -> Wanted<'static> {
        Wanted::Ssm(Some(Registered { name, machine_id: "here", replaces }))
    }

    #[test]
    fn a_clone_must_say_which_machine_it_is() {
        let on_clone = |intent| choose(intent, &registered("mi-1", None), None, "clone");
        assert!(on_clone(Intent::Unstated).is_err());
        assert_eq!(on_clone(Intent::Keep), Ok(Some("mi-1")));
        assert_eq!(on_clone(Intent::New), Ok(None));
    }

    #[test]
    fn a_joined_node_changes_its_name_only_when_told_to() {
        let joined = joined_as("old");
        for wanted in [Wanted::Named("new"), Wanted::Ssm(None), registered("mi-1", None)] {
            assert!(choose(Intent::Keep, &wanted, Some(&joined), "here").is_err());
            assert!(choose(Intent::New, &wanted, Some(&joined), "here").is_ok());
        }
    }

    #[test]
    fn a_replacement_that_was_cut_short_goes_on_without_another_slot() {
        let wanted = registered("mi-2", Some("mi-1"));
        assert_eq!(
            choose(Intent::Unstated, &wanted, Some(&joined_as("mi-1")), "here"),
            Ok(Some("mi-2"))
        );
    }
}
