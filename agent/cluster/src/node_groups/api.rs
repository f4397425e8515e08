//! The requests about NodeGroups that kube's `Api` does not make as it stands.

use k8s_openapi::Resource as _;
use kube::api::{ListParams, PostParams};
use kube::core::Request;
use kube::{Api, Resource};
use model::Problem;
use serde_json::json;

use super::status::NodeGroupStatus;
use super::types::NodeGroup;
use crate::api_error::{ErrorText, status_code};

/// For the requests of the controller.
pub fn explain(error: kube::Error) -> Problem {
    let text = ErrorText {
        refused: "the cluster refused the NodeGroup controller's request",
        unreachable: Some("the NodeGroup controller cannot reach the cluster"),
        credentials_fix: "Renew its credentials.",
        request_fix: "Run `nodegraft hub manifest | kubectl apply -f -`, or upgrade the Helm chart.",
    };
    text.explain(error)
}

/// `None` if the cluster lacks their definition.
pub async fn any_exists(client: &kube::Client) -> kube::Result<Option<bool>> {
    match Api::<NodeGroup>::all(client.clone()).list(&ListParams::default().limit(1)).await {
        Err(error) if status_code(&error) == Some(404) => Ok(None),
        listed => Ok(Some(!listed?.items.is_empty())),
    }
}

/// Fails with a conflict if the group has changed in any way since it was read.
pub async fn write_status(
    client: &kube::Client,
    group: &NodeGroup,
    status: &NodeGroupStatus,
) -> kube::Result<NodeGroup> {
    let metadata = &group.metadata;
    let body = json!({
        "apiVersion": NodeGroup::API_VERSION,
        "kind": NodeGroup::KIND,
        "metadata": {"name": metadata.name, "resourceVersion": metadata.resource_version},
        "status": status,
    });
    let request = Request::new(NodeGroup::url_path(&(), None))
        .replace_subresource(
            "status",
            group.name(),
            &PostParams::default(),
            body.to_string().into(),
        )
        .map_err(kube::Error::BuildRequest)?;
    client.request(request).await
}
