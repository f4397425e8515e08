//! The checks `access-entry` and `rbac`: whether the cluster authenticates and authorizes the hub.

use std::sync::Arc;

use cluster::manifest::HUB_GROUP as GROUP;
use cluster::node_groups;
use cluster::overlay_peers::{APPLY_MANIFEST, AwsRole, HubClient, Records, explain};
use k8s_openapi::api::authentication::v1::{SelfSubjectReview, UserInfo};
use kube::api::PostParams;
use model::config::{EksCluster, HubConfig};
use model::health::Check;
use model::{Problem, Result};

use crate::control::rbac;

pub struct ClusterPermissions {
    pub checks: Vec<Check>,
    /// What keeps the hub from starting.
    pub can_start: Result<()>,
}

impl ClusterPermissions {
    fn rejected(problem: Problem) -> Self {
        let checks = vec![
            Check::new("access-entry", Err(problem.clone())),
            Check::skipped("rbac", "the cluster has not accepted the hub"),
        ];
        Self { checks, can_start: Err(problem) }
    }
}

/// Gives the hub's client, or what keeps it from starting, and the two checks.
pub async fn connect(
    config: &HubConfig,
    role: Option<&Arc<AwsRole>>,
) -> (Result<HubClient>, Vec<Check>) {
    let cluster = HubClient::connect(config, role, &host::proxy::saved()).await;
    let role_in_use = if config.kubeconfig.is_none() { role.map(Arc::as_ref) } else { None };
    let ClusterPermissions { checks, can_start } = match &cluster {
        Ok(cluster) => cluster_permissions(&cluster.client, role_in_use).await,
        Err(problem) => ClusterPermissions::rejected(problem.clone()),
    };
    (can_start.and(cluster), checks)
}

/// `role` is the one that the client authenticates as, if it does so.
pub async fn cluster_permissions(
    client: &kube::Client,
    role: Option<&AwsRole>,
) -> ClusterPermissions {
    review_permissions(client, role).await.unwrap_or_else(ClusterPermissions::rejected)
}

async fn review_permissions(
    client: &kube::Client,
    role: Option<&AwsRole>,
) -> Result<ClusterPermissions> {
    let user = authenticate(client, role).await?;
    let missing = rbac::missing_permissions(client).await?;
    if !missing.essential.is_empty()
        && let Some(role) = role
    {
        check_has_hubs_group(role, user.groups.unwrap_or_default()).await?;
    }
    let username = user.username.unwrap_or_default();
    let forbidden = |what: &str, permissions: &[String]| {
        let cause = format!("{username} may not {}", permissions.join(", "));
        Err(Problem::new(what, cause, APPLY_MANIFEST))
    };
    let can_start = if missing.essential.is_empty() {
        Records::new(client.clone()).list().await.map(drop)
    } else {
        forbidden("the hub lacks RBAC permissions", &missing.essential)
    };
    let rbac = if can_start.is_ok() && !missing.added_later.is_empty() {
        forbidden("the hub works, but its manifest is an earlier release's", &missing.added_later)
    } else if can_start.is_ok() && matches!(node_groups::any_exists(client).await, Ok(None)) {
        let cause = "the cluster has no definition of NodeGroup";
        Err(Problem::new("the hub works, but leads no rollouts", cause, APPLY_MANIFEST))
    } else {
        can_start.clone()
    };
    let checks = vec![
        Check::new("access-entry", Ok(format!("the cluster knows the hub as {username}"))),
        Check::new("rbac", rbac.map(|()| "it has its resources and every permission".into())),
    ];
    Ok(ClusterPermissions { checks, can_start })
}

async fn authenticate(client: &kube::Client, role: Option<&AwsRole>) -> Result<UserInfo> {
    let reviews = kube::Api::<SelfSubjectReview>::all(client.clone());
    match reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await {
        Ok(review) => Ok(review.status.and_then(|status| status.user_info).unwrap_or_default()),
        Err(kube::Error::Api(status)) if status.code == 401 => Err(match role {
            Some(role) => {
                access_entry_problem(role, "create", &[GROUP.into()], "it has no access entry")
                    .await?
            }
            None => Problem::new(
                "the cluster does not accept the hub",
                &status.message,
                "Renew the credentials in the hub's kubeconfig.",
            ),
        }),
        Err(error) => Err(explain(error)),
    }
}

async fn check_has_hubs_group(role: &AwsRole, mut groups: Vec<String>) -> Result<()> {
    if groups.iter().any(|group| group == GROUP) {
        return Ok(());
    }
    // The command replaces the entry's groups. One that a shell would misread is left out.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ":._-".contains(c);
    groups.retain(|group| !group.starts_with("system:") && group.chars().all(is_plain));
    groups.push(GROUP.into());
    Err(access_entry_problem(role, "update", &groups, "its access entry lacks the hubs' group")
        .await?)
}

/// Fails if STS does not tell the role's ARN, which the fix needs.
async fn access_entry_problem(
    role: &AwsRole,
    verb: &str,
    groups: &[String],
    cause: &str,
) -> Result<Problem> {
    let EksCluster { name, region } = &role.cluster;
    let arn = role.arn().await?;
    Ok(Problem::new(
        format!("the cluster {name} does not accept {arn} as a hub"),
        cause,
        format!(
            "Run `aws eks {verb}-access-entry --region {region} --cluster-name {name} \
             --principal-arn {arn} --kubernetes-groups {}`.",
            groups.join(" ")
        ),
    ))
}
