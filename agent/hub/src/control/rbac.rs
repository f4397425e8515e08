//! Asks the API server whether the hub has each RBAC permission that its own manifest grants.

use cluster::manifest;
use cluster::overlay_peers::explain;
use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use model::Result;
use serde::Deserialize;

/// What release 0.1 granted, by resource. A hub does not start without these. It must start without
/// any that is added later, or an upgrade of its package would stop the gateway: never add to this.
const ESSENTIAL: [(&str, &[&str]); 9] = [
    ("overlaypeers", &["get", "list", "watch", "create", "update", "delete"]),
    ("overlayclaims", &["get", "list", "create", "update", "delete"]),
    ("overlaypools", &["get", "create", "update"]),
    ("certificatesigningrequests", &["get", "list", "watch", "patch"]),
    ("signers", &["approve", "sign"]),
    ("nodes", &["list"]),
    ("networkpolicies", &["list"]),
    ("secrets", &["get", "create"]),
    ("leases", &["get", "create", "update"]),
];

#[derive(Deserialize)]
struct ManifestObject {
    metadata: ObjectMeta,
    #[serde(default)]
    rules: Vec<PolicyRule>,
}

/// Each as `verb resource`.
#[derive(Debug, Default)]
pub struct MissingPermissions {
    pub essential: Vec<String>,
    pub added_later: Vec<String>,
}

fn verb_and_resource(permission: &ResourceAttributes) -> (&str, &str) {
    let ResourceAttributes { verb, resource, .. } = permission;
    (verb.as_deref().unwrap_or_default(), resource.as_deref().unwrap_or_default())
}

pub fn is_essential(permission: &ResourceAttributes) -> bool {
    let (verb, resource) = verb_and_resource(permission);
    ESSENTIAL.iter().any(|(name, verbs)| *name == resource && verbs.contains(&verb))
}

/// Each once. The manifest must be one of ours.
pub fn granted_by(manifest: &str) -> Vec<ResourceAttributes> {
    let mut permissions = Vec::new();
    for document in serde_yaml::Deserializer::from_str(manifest) {
        let ManifestObject { metadata, rules } =
            ManifestObject::deserialize(document).expect("the manifest is ours");
        for rule in rules {
            let first = |list: &Option<Vec<String>>| list.iter().flatten().next().cloned();
            for path in rule.resources.iter().flatten() {
                let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
                let granted = rule.verbs.iter().map(|verb| ResourceAttributes {
                    verb: Some(verb.clone()),
                    group: first(&rule.api_groups),
                    resource: Some(resource.into()),
                    subresource: Some(subresource.into()),
                    name: first(&rule.resource_names),
                    namespace: metadata.namespace.clone(),
                    ..ResourceAttributes::default()
                });
                for permission in granted {
                    let for_any_name = ResourceAttributes { name: None, ..permission.clone() };
                    if !permissions.contains(&permission) && !permissions.contains(&for_any_name) {
                        permissions.push(permission);
                    }
                }
            }
        }
    }
    permissions
}

async fn is_allowed(client: &kube::Client, permission: &ResourceAttributes) -> Result<bool> {
    let spec = SelfSubjectAccessReviewSpec {
        resource_attributes: Some(permission.clone()),
        ..Default::default()
    };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
    let answer = reviews.create(&PostParams::default(), &review).await.map_err(explain)?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}

pub async fn missing_permissions(client: &kube::Client) -> Result<MissingPermissions> {
    let permissions = granted_by(manifest::HUB);
    let reviews = permissions.iter().map(|permission| is_allowed(client, permission));
    let answers = try_join_all(reviews).await?;
    let mut missing = MissingPermissions::default();
    for (permission, _) in permissions.iter().zip(answers).filter(|(_, allowed)| !allowed) {
        let (verb, resource) = verb_and_resource(permission);
        let list = if is_essential(permission) {
            &mut missing.essential
        } else {
            &mut missing.added_later
        };
        list.push(format!("{verb} {resource}"));
    }
    Ok(missing)
}

pub(super) async fn may_delete_nodes(client: &kube::Client) -> bool {
    let permission = ResourceAttributes {
        verb: Some("delete".into()),
        resource: Some("nodes".into()),
        ..ResourceAttributes::default()
    };
    is_allowed(client, &permission).await.unwrap_or(false)
}
