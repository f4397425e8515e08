//! The EKS calls with which an administrator changes a cluster.

use http::Method;
use ipnet::IpNet;
use model::partition;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::Error;
use crate::eks::Eks;
use crate::signing::encode;

/// EKS takes one at a time.
pub enum ClusterChange {
    /// From `CONFIG_MAP` to `API_AND_CONFIG_MAP`, for good.
    EnableAccessEntries,
    /// Each list replaces the one that is there.
    RemoteNetworks { nodes: Vec<IpNet>, pods: Vec<IpNet> },
}

#[derive(Debug, Deserialize)]
pub struct Update {
    pub id: String,
    /// `InProgress`, `Successful`, `Failed` or `Cancelled`.
    pub status: String,
    pub errors: Option<Vec<UpdateError>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UpdateError {
    pub error_message: Option<String>,
}

/// What an access entry gives.
#[derive(Debug, Clone, Default)]
pub struct Access {
    /// Those to which its `AmazonEKSClusterAdminPolicy` is limited.
    pub admin_namespaces: Vec<String>,
    /// It has groups, or another policy.
    pub has_other_rights: bool,
}

#[derive(Deserialize)]
struct UpdateReply {
    update: Update,
}

/// For a call whose goal is met already if EKS answers with `code`.
fn unless(code: &str, result: Result<IgnoredAny, Error>) -> Result<(), Error> {
    match result {
        Err(Error::Refused(refusal)) if refusal.code == code => Ok(()),
        result => result.map(drop),
    }
}

fn with_token(mut body: Value) -> Option<Value> {
    body["clientRequestToken"] = uuid::Uuid::new_v4().to_string().into();
    Some(body)
}

fn entry_path(cluster: &str, principal: &str) -> String {
    format!("/clusters/{}/access-entries/{}", encode(cluster), encode(principal))
}

impl Eks<'_> {
    pub async fn start_update(
        &self,
        cluster: &str,
        change: &ClusterChange,
    ) -> Result<Update, Error> {
        let list = |cidrs: &[IpNet]| match cidrs {
            [] => json!([]),
            _ => json!([{"cidrs": cidrs}]),
        };
        let body = match change {
            ClusterChange::EnableAccessEntries => {
                json!({"accessConfig": {"authenticationMode": "API_AND_CONFIG_MAP"}})
            }
            ClusterChange::RemoteNetworks { nodes, pods } => json!({"remoteNetworkConfig": {
                "remoteNodeNetworks": list(nodes),
                "remotePodNetworks": list(pods),
            }}),
        };
        let path = format!("/clusters/{}/update-config", encode(cluster));
        let reply = self.call("eks:UpdateClusterConfig", (Method::POST, &path), with_token(body));
        reply.await.map(|UpdateReply { update }| update)
    }

    pub async fn update(&self, cluster: &str, id: &str) -> Result<Update, Error> {
        let path = format!("/clusters/{}/updates/{}", encode(cluster), encode(id));
        self.get("eks:DescribeUpdate", &path).await.map(|UpdateReply { update }| update)
    }

    pub async fn create_addon(&self, cluster: &str, name: &str) -> Result<(), Error> {
        let path = format!("/clusters/{}/addons", encode(cluster));
        let body = with_token(json!({"addonName": name}));
        let made = self.call("eks:CreateAddon", (Method::POST, &path), body).await;
        unless("ResourceInUseException", made)
    }

    pub async fn create_access_entry(&self, cluster: &str, principal: &str) -> Result<(), Error> {
        let path = format!("/clusters/{}/access-entries", encode(cluster));
        let body = with_token(json!({"principalArn": principal}));
        let made = self.call("eks:CreateAccessEntry", (Method::POST, &path), body).await;
        unless("ResourceInUseException", made)
    }

    pub async fn delete_access_entry(&self, cluster: &str, principal: &str) -> Result<(), Error> {
        let path = entry_path(cluster, principal);
        let gone = self.call("eks:DeleteAccessEntry", (Method::DELETE, &path), None).await;
        unless("ResourceNotFoundException", gone)
    }

    fn admin_policy(&self) -> String {
        let partition = partition::name(self.region);
        format!("arn:{partition}:eks::aws:cluster-access-policy/AmazonEKSClusterAdminPolicy")
    }

    /// `None` if the principal has no access entry.
    pub async fn access(&self, cluster: &str, principal: &str) -> Result<Option<Access>, Error> {
        let path = entry_path(cluster, principal);
        let entry: Value = match self.get("eks:DescribeAccessEntry", &path).await {
            Err(Error::Refused(refusal)) if refusal.status == 404 => return Ok(None),
            entry => entry?,
        };
        let path = format!("{path}/access-policies?maxResults=100");
        let listed: Value = self.get("eks:ListAssociatedAccessPolicies", &path).await?;
        let policies = listed["associatedAccessPolicies"].as_array().into_iter().flatten();
        let (admin, others): (Vec<_>, Vec<_>) =
            policies.partition(|policy| policy["policyArn"] == self.admin_policy());
        let namespaces = admin.first().map(|policy| &policy["accessScope"]["namespaces"]);
        let groups = entry["accessEntry"]["kubernetesGroups"].as_array();
        Ok(Some(Access {
            admin_namespaces: namespaces
                .and_then(|list| Vec::deserialize(list).ok())
                .unwrap_or_default(),
            has_other_rights: !others.is_empty() || groups.is_some_and(|groups| !groups.is_empty()),
        }))
    }

    /// Over these namespaces, or with none over the whole cluster. It replaces any earlier scope, and
    /// the principal must have an access entry.
    pub async fn grant_admin(
        &self,
        cluster: &str,
        principal: &str,
        namespaces: &[String],
    ) -> Result<(), Error> {
        let path = format!("{}/access-policies", entry_path(cluster, principal));
        let scope = match namespaces {
            [] => json!({"type": "cluster"}),
            _ => json!({"type": "namespace", "namespaces": namespaces}),
        };
        let body = json!({"policyArn": self.admin_policy(), "accessScope": scope});
        let granted = self.call("eks:AssociateAccessPolicy", (Method::POST, &path), Some(body));
        granted.await.map(|IgnoredAny| ())
    }

    pub async fn revoke_admin(&self, cluster: &str, principal: &str) -> Result<(), Error> {
        let policy = encode(&self.admin_policy());
        let path = format!("{}/access-policies/{policy}", entry_path(cluster, principal));
        let gone = self.call("eks:DisassociateAccessPolicy", (Method::DELETE, &path), None).await;
        unless("ResourceNotFoundException", gone)
    }
}
