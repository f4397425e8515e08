//! The cluster's stack as CloudFormation has it.

use aws::Credentials;
use aws::cloudformation::{CloudFormation, Stack};
use aws::workstation::Session;
use model::{Digest, Problem, Result};
use serde_json::Value;

use super::settings::Settings;
use crate::access::explain;

/// The resource whose metadata has the settings. A change of the template's own would be no update.
pub const BUCKET: &str = "Bucket";
pub const SETTINGS_KEY: &str = "Nodegraft";
/// The logical IDs of the hubs' instances, which are also the outputs that have their IDs.
pub const INSTANCES: [&str; 2] = ["Hub1Instance", "Hub2Instance"];

/// A stack's name may have no underscore, so a hash keeps `a_b` apart from `a-b`.
pub fn name(cluster: &str) -> String {
    match cluster.replace('_', "-") {
        same if same == cluster => format!("nodegraft-{cluster}"),
        other => format!("nodegraft-{other}-{}", &Digest::of(cluster).as_str()[..8]),
    }
}

#[derive(Debug, Clone)]
pub struct Deployed {
    pub stack: Stack,
    pub template: Value,
    pub settings: Settings,
}

pub fn api<'a>(session: &'a Session, credentials: &'a Credentials) -> CloudFormation<'a> {
    CloudFormation { http: &session.http, region: &session.region, credentials }
}

impl Deployed {
    pub async fn read(session: &Session, name: &str) -> Result<Option<Self>> {
        let credentials = session.credentials().await?;
        let api = api(session, &credentials);
        let Some(stack) = api.stack(name).await.map_err(explain)? else { return Ok(None) };
        let text = api.template(&stack.id).await.map_err(explain)?;
        let template: Value = serde_json::from_str(&text).unwrap_or_default();
        let saved = template["Resources"][BUCKET]["Metadata"][SETTINGS_KEY].as_str();
        let settings = Settings::parse(saved.ok_or_else(|| {
            Problem::new(
                format!("cannot use the stack {name}"),
                "`nodegraft setup` has not made it",
                "Delete that stack, or create it again under another name.",
            )
        })?)?;
        Ok(Some(Self { stack, template, settings }))
    }

    /// The items of an output that lists them with commas.
    pub fn listed(&self, output: &str) -> Vec<String> {
        let text = self.stack.outputs.get(output).into_iter();
        text.flat_map(|text| text.split(',')).map(Into::into).collect()
    }

    pub fn output(&self, output: &str) -> Result<&str> {
        self.stack.outputs.get(output).map(String::as_str).ok_or_else(|| self.unfinished())
    }

    pub fn unfinished(&self) -> Problem {
        Problem::new(
            "the cluster's setup is unfinished",
            format!("its stack lacks a part, and is {}", self.stack.status),
            "Run `nodegraft setup` for it again.",
        )
    }

    pub fn stuck_in_rollback(&self) -> Problem {
        Problem::new(
            "cannot update the cluster's stack",
            "the rollback of its last update has failed",
            format!(
                "Run `aws cloudformation continue-update-rollback --stack-name {}`.",
                self.stack.id
            ),
        )
    }

    pub fn has_instances(&self) -> bool {
        INSTANCES.iter().any(|id| self.template["Resources"].get(id).is_some())
    }

    /// It can then only be deleted, and nothing outside it has been changed.
    pub fn has_failed_at_creation(&self) -> bool {
        matches!(&*self.stack.status, "CREATE_FAILED" | "ROLLBACK_COMPLETE" | "ROLLBACK_FAILED")
    }
}

#[cfg(test)]
mod tests {
    use super::name;

    #[test]
    fn no_two_clusters_share_a_stack() {
        assert_eq!(name("a-b"), "nodegraft-a-b");
        assert!(name("a_b").starts_with("nodegraft-a-b-"));
        assert_ne!(name("a_b-c"), name("a-b_c"));
    }
}
