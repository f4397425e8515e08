//! The objects that a hub needs in the cluster, and how an administrator puts them there.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, ResourceExt};
use model::{Problem, Result};
use serde::Deserialize;

use crate::admin::{Admin, call};
use crate::api_error::status_code;

/// The custom resources and the RBAC permissions that a hub needs.
pub const HUB: &str = include_str!("hub-manifest.yaml");
/// The manifest grants its permissions to this group too.
pub const HUB_GROUP: &str = "nodegraft:hubs";

const UNTIL_ESTABLISHED: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(200)).with_max_times(300);

fn objects(admin: &Admin, manifest: &str) -> Vec<(Api<DynamicObject>, DynamicObject)> {
    let with_api = |document| {
        let object = DynamicObject::deserialize(document).expect("our manifest has only objects");
        let kind = object.types.as_ref().and_then(|types| GroupVersionKind::try_from(types).ok());
        let resource = ApiResource::from_gvk(&kind.expect("each of our objects has a kind"));
        let api = match object.namespace() {
            Some(namespace) => Api::namespaced_with(admin.client.clone(), &namespace, &resource),
            None => Api::all_with(admin.client.clone(), &resource),
        };
        (api, object)
    };
    serde_yaml::Deserializer::from_str(manifest).map(with_api).collect()
}

/// Applies one of our own manifests server-side, and waits until its custom resources are served.
pub async fn apply(admin: &Admin, manifest: &str) -> Result<()> {
    let ours = PatchParams::apply("nodegraft").force();
    for (api, object) in objects(admin, manifest) {
        let (name, patch) = (object.name_any(), Patch::Apply(&object));
        let applied = call(|| api.patch(&name, &ours, &patch)).await?;
        if applied.types.is_some_and(|types| types.kind == "CustomResourceDefinition") {
            let established = || check_established(&api, &name);
            established.retry(UNTIL_ESTABLISHED).when(Problem::is_transient).await?;
        }
    }
    Ok(())
}

async fn check_established(api: &Api<DynamicObject>, name: &str) -> Result<()> {
    let definition = call(|| api.get(name)).await?;
    let mut conditions = definition.data["status"]["conditions"].as_array().into_iter().flatten();
    if conditions.any(|one| one["type"] == "Established" && one["status"] == "True") {
        return Ok(());
    }
    let problem = Problem::new(
        format!("the cluster does not serve {name}"),
        "its definition is not established",
        format!("See why with `kubectl describe crd {name}`."),
    );
    Err(problem.transient())
}

/// Deletes its objects, and with them every custom resource and all that is in its namespace.
pub async fn delete(admin: &Admin, manifest: &str) -> Result<()> {
    let options = DeleteParams::default();
    for (api, object) in objects(admin, manifest).iter().rev() {
        call(|| async {
            match api.delete(&object.name_any(), &options).await {
                Err(error) if status_code(&error) == Some(404) => Ok(()),
                result => result.map(drop),
            }
        })
        .await?;
    }
    Ok(())
}
