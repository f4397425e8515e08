//! A NodeGroup as the API has it, and what its fields mean.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ObjectMeta;
use kube::core::{ClusterResourceScope, Selector};
use model::config::GroupSettings;
use model::drain::Deletions;
use model::group::{Agent, AgentBinary, GroupGoal, RebootPolicy};
use model::{Digest, Problem, Result, Version};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::status::NodeGroupStatus;

const REVISION_LENGTH: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub metadata: ObjectMeta,
    pub spec: NodeGroupSpec,
    #[serde(default)]
    pub status: NodeGroupStatus,
}

impl k8s_openapi::Resource for NodeGroup {
    const API_VERSION: &str = "nodegraft.io/v1alpha1";
    const GROUP: &str = "nodegraft.io";
    const KIND: &str = "NodeGroup";
    const VERSION: &str = "v1alpha1";
    const URL_PATH_SEGMENT: &str = "nodegroups";
    type Scope = ClusterResourceScope;
}

impl k8s_openapi::Metadata for NodeGroup {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Its values are checked only when they are used, so that one bad group cannot spoil a list.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeGroupSpec {
    pub node_selector: NodeSelector,
    pub config: Value,
    pub version: Option<String>,
    pub agent: Option<AgentSpec>,
    pub reboot: RebootPolicy,
    pub disruption: Disruption,
    pub termination_grace_period: Option<String>,
    pub drain: DrainSpec,
    pub paused: bool,
    pub skip_nodes: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeSelector {
    #[serde(flatten)]
    pub terms: LabelSelector,
    /// Passed over, a misspelt key would leave a selector that takes every node.
    #[serde(flatten)]
    unknown: BTreeMap<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentSpec {
    pub version: Option<String>,
    pub amd64: Option<AgentBinary>,
    pub arm64: Option<AgentBinary>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disruption {
    pub budgets: Vec<Budget>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub nodes: String,
    pub schedule: Option<String>,
    pub duration: Option<String>,
    pub reasons: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DrainSpec {
    pub delete_empty_dir_data: bool,
    pub delete_unmanaged_pods: bool,
}

impl NodeGroup {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Changes with what the nodes should be, and not with how they get there.
    pub fn revision(&self) -> String {
        let NodeGroupSpec { config, version, agent, reboot, .. } = &self.spec;
        let agent = agent.as_ref().map(|agent| json!([agent.version, agent.amd64, agent.arm64]));
        let mut goal = json!([config, version, agent, reboot]);
        goal.sort_all_objects();
        Digest::of(goal.to_string()).as_str()[..REVISION_LENGTH].to_owned()
    }

    pub fn goal(&self) -> Result<GroupGoal> {
        Ok(GroupGoal {
            settings: GroupSettings::read(self.name(), &self.spec.config)?,
            version: self.spec.version.as_deref().map(str::parse).transpose()?,
            agent: self.agent()?,
            reboot: self.spec.reboot,
        })
    }

    pub fn agent(&self) -> Result<Option<Agent>> {
        self.spec.agent.as_ref().map(AgentSpec::read).transpose()
    }

    pub fn selector(&self) -> Result<Selector> {
        let invalid = |cause, fix| Problem::new("spec.nodeSelector is invalid", cause, fix);
        let NodeSelector { terms, unknown } = &self.spec.node_selector;
        if let Some(key) = unknown.keys().next() {
            return Err(invalid(
                format!("it has the key {key:?}"),
                "Put labels under matchLabels.",
            ));
        }
        Selector::try_from(terms.clone()).map_err(|error| {
            invalid(error.to_string(), "Use the operators In, NotIn, Exists and DoesNotExist.")
        })
    }

    pub fn may_delete(&self) -> Deletions {
        Deletions {
            empty_dir_data: self.spec.drain.delete_empty_dir_data,
            unmanaged_pods: self.spec.drain.delete_unmanaged_pods,
        }
    }

    pub fn termination_grace_period(&self) -> Result<Option<Duration>> {
        let parse = |text: &String| {
            let duration =
                text.parse::<SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
            duration.ok_or_else(|| {
                Problem::new(
                    "spec.terminationGracePeriod is invalid",
                    format!("{text:?} is not a duration"),
                    "Write it like 1h30m.",
                )
            })
        };
        self.spec.termination_grace_period.as_ref().map(parse).transpose()
    }
}

impl AgentSpec {
    fn read(&self) -> Result<Agent> {
        let invalid = |cause: &str, fix: &str| Problem::new("spec.agent is invalid", cause, fix);
        let named = [("amd64", &self.amd64), ("arm64", &self.arm64)].into_iter();
        let binaries: BTreeMap<_, _> =
            named.filter_map(|(name, binary)| Some((name.to_owned(), binary.clone()?))).collect();
        match (&self.version, binaries.is_empty()) {
            (None, false) => Ok(Agent::Binaries(binaries)),
            (Some(text), true) => {
                let version = Version::find(text).filter(|version| version.to_string() == *text);
                version.map(Agent::Package).ok_or_else(|| {
                    invalid(&format!("{text:?} is not a version"), "Write it like 0.2.1.")
                })
            }
            _ => Err(invalid(
                "it needs either a version or binaries",
                "Give version for packages, or a url and sha256 under amd64 or arm64.",
            )),
        }
    }
}
