//! Asks the API server whether the hub has each right that its own manifest grants.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use model::Result;
use serde::Deserialize;

use crate::api::explain;

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
    #[serde(default)]
    rules: Vec<PolicyRule>,
}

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

/// Each as `verb resource`.
#[derive(Default)]
pub struct Lacking {
    pub essential: Vec<String>,
    pub added_later: Vec<String>,
}

fn verb_and_resource(right: &ResourceAttributes) -> (&str, &str) {
    (right.verb.as_deref().unwrap_or_default(), right.resource.as_deref().unwrap_or_default())
}

fn is_essential(right: &ResourceAttributes) -> bool {
    let (verb, resource) = verb_and_resource(right);
    ESSENTIAL.iter().any(|(name, verbs)| *name == resource && verbs.contains(&verb))
}

fn granted(manifest: &str) -> Vec<ResourceAttributes> {
    let mut all = Vec::new();
    for document in serde_yaml::Deserializer::from_str(manifest) {
        let Object { metadata, rules } =
            Object::deserialize(document).expect("the manifest is ours");
        for rule in rules {
            let first = |list: &Option<Vec<String>>| list.iter().flatten().next().cloned();
            for path in rule.resources.iter().flatten() {
                let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
                all.extend(rule.verbs.iter().map(|verb| ResourceAttributes {
                    verb: Some(verb.clone()),
                    group: first(&rule.api_groups),
                    resource: Some(resource.into()),
                    subresource: Some(subresource.into()),
                    name: first(&rule.resource_names),
                    namespace: metadata.namespace.clone(),
                    ..ResourceAttributes::default()
                }));
            }
        }
    }
    all
}

async fn has(client: &kube::Client, right: &ResourceAttributes) -> Result<bool> {
    let spec = SelfSubjectAccessReviewSpec {
        resource_attributes: Some(right.clone()),
        ..Default::default()
    };
    let question = SelfSubjectAccessReview { spec, ..Default::default() };
    let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
    let answer = reviews.create(&PostParams::default(), &question).await.map_err(explain)?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}

pub async fn lacking(client: &kube::Client) -> Result<Lacking> {
    let rights = granted(crate::MANIFEST);
    let answers = try_join_all(rights.iter().map(|right| has(client, right))).await?;
    let mut lacking = Lacking::default();
    for (right, _) in rights.iter().zip(answers).filter(|(_, allowed)| !allowed) {
        let (verb, resource) = verb_and_resource(right);
        let list =
            if is_essential(right) { &mut lacking.essential } else { &mut lacking.added_later };
        list.push(format!("{verb} {resource}"));
    }
    Ok(lacking)
}

pub async fn may_delete_nodes(client: &kube::Client) -> bool {
    let right = ResourceAttributes {
        verb: Some("delete".into()),
        resource: Some("nodes".into()),
        ..ResourceAttributes::default()
    };
    has(client, &right).await.unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_essential_rights_are_those_of_the_first_release() {
        let first = granted(include_str!("../../../tests/lab/hub-manifest-0.1.yaml"));
        let mut essential = granted(crate::MANIFEST);
        essential.retain(is_essential);
        assert_eq!(essential, first);
    }
}
