//! Whether the hub has the right to patch and delete Pods, and the policies that narrow it.

use cluster::api_error::status_code;
use cluster::holding::APPLY_MANIFEST;
use cluster::overlay_peers::explain;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::Api;
use kube::api::DeleteParams;
use model::{Problem, Result};

/// Each has a binding of the same name.
const POLICIES: [&str; 2] = ["nodegraft-hold-pods", "nodegraft-hold-pods-nodes"];
const ROLE_BINDING: &str = "nodegraft-hold-pods";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Access {
    /// The manifest is not applied.
    Withheld,
    Guarded,
    /// The hub has the right, and a policy is not in force.
    Unguarded(Problem),
}

/// Only the role that has the right may read the policies, so a refusal says that it is not granted.
pub async fn access(client: &kube::Client) -> Result<Access> {
    for name in POLICIES {
        match is_in_force(client, name).await {
            Ok(true) => {}
            Err(error) if status_code(&error) == Some(403) => return Ok(Access::Withheld),
            Err(error) if status_code(&error) != Some(404) => return Err(explain(error)),
            Ok(false) | Err(_) => {
                return Ok(Access::Unguarded(Problem::new(
                    "the hub's right to change Pods has no limit",
                    format!("the admission policy {name} is not in force"),
                    format!("{APPLY_MANIFEST} It needs Kubernetes 1.30."),
                )));
            }
        }
    }
    Ok(Access::Guarded)
}

async fn is_in_force(client: &kube::Client, name: &str) -> kube::Result<bool> {
    Api::<ValidatingAdmissionPolicy>::all(client.clone()).get_metadata(name).await?;
    let binding = Api::<ValidatingAdmissionPolicyBinding>::all(client.clone()).get(name).await?;
    let actions = binding.spec.and_then(|spec| spec.validation_actions);
    Ok(actions.is_some_and(|actions| actions.iter().any(|action| action == "Deny")))
}

/// For every replica.
pub(super) async fn give_up(client: &kube::Client) -> Result<()> {
    let bindings = Api::<ClusterRoleBinding>::all(client.clone());
    bindings.delete(ROLE_BINDING, &DeleteParams::default()).await.map(drop).map_err(explain)
}
