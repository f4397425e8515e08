//! What a node asks of the Kubernetes API, within the rights of a node identity, and in [`admin`]
//! what an administrator does.

pub mod admin;
pub mod api_error;
mod certificates;
mod kubeconfig;
mod node;
pub mod overlay_peers;
mod pods;
mod reports;
mod transport;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use host::net::ApiRoute;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ListParams, Patch, PatchParams, PostParams, WatchEvent, WatchParams};
use model::cluster::Connection;
use model::{Minor, Problem, Result, Secret, Version};
use serde_json::json;

use self::api_error::ErrorText;
pub use self::certificates::Answer;
pub use self::node::{Node, Readiness};
pub use self::transport::reach;

/// Gives a bearer token for each request.
pub type Tokens = Arc<dyn Fn() -> BoxFuture<'static, Result<Secret>> + Send + Sync>;

pub enum ClientAuth {
    Tokens(Tokens),
    /// With its key, in PEM. Without one the caller is anonymous.
    Certificate(Option<Secret>),
}

const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// How the API server takes the node's token.
#[derive(Debug, PartialEq, Eq)]
pub enum AuthStatus {
    Accepted,
    Unknown,
    /// Known, but not as this node.
    Mistaken {
        username: String,
    },
}

#[derive(Clone)]
pub struct NodeClient {
    client: kube::Client,
    endpoint: String,
    node_name: String,
    /// For a request that is refused.
    rights_fix: &'static str,
}

impl NodeClient {
    pub fn new(
        connection: &Connection,
        detour: Option<&ApiRoute>,
        node_name: &str,
        login: ClientAuth,
    ) -> Result<Self> {
        Ok(Self {
            rights_fix: match login {
                ClientAuth::Tokens(_) => {
                    "Check that the node's role has an access entry of type HYBRID_LINUX."
                }
                ClientAuth::Certificate(_) => "`nodegraft debug` checks the node's certificate.",
            },
            client: transport::with_login(&connection.endpoint, &connection.ca, detour, login)?,
            endpoint: connection.endpoint.clone(),
            node_name: node_name.to_owned(),
        })
    }

    fn nodes(&self) -> kube::Api<core::Node> {
        kube::Api::all(self.client.clone())
    }

    fn explain(&self, error: kube::Error) -> Problem {
        let text = ErrorText {
            refused: &format!("the API server {} failed a request", self.endpoint),
            unreachable: None,
            credentials_fix: self.rights_fix,
            request_fix: self.rights_fix,
        };
        text.explain(error)
    }

    /// Makes a call with retries. An HTTP status among `expected` is an answer, not a failure.
    async fn call<T, F>(&self, expected: &[u16], request: impl Fn() -> F) -> Result<Result<T, u16>>
    where
        F: Future<Output = kube::Result<T>>,
    {
        host::net::retrying(|| async {
            match tokio::time::timeout(CALL_TIMEOUT, request()).await {
                Ok(Ok(value)) => Ok(Ok(value)),
                Ok(Err(kube::Error::Api(status))) if expected.contains(&status.code) => {
                    Ok(Err(status.code))
                }
                Ok(Err(error)) => Err(self.explain(error)),
                Err(_) => Err(Problem::new(
                    format!("the API server {} does not answer", self.endpoint),
                    format!("a request took more than {} s", CALL_TIMEOUT.as_secs()),
                    "Check the cluster's health, and the link to it.",
                )),
            }
        })
        .await
    }

    pub async fn auth_status(&self) -> Result<AuthStatus> {
        let reviews = kube::Api::<SelfSubjectReview>::all(self.client.clone());
        let (options, question) = (PostParams::default(), SelfSubjectReview::default());
        let user = match self.call(&[401, 403, 404], || reviews.create(&options, &question)).await?
        {
            Err(401 | 403) => return Ok(AuthStatus::Unknown),
            // Before 1.28 there is no such review, and getting this far has to do.
            Err(_) => return Ok(AuthStatus::Accepted),
            Ok(review) => review.status.and_then(|status| status.user_info).unwrap_or_default(),
        };
        let username = user.username.unwrap_or_default();
        let is_node =
            user.groups.is_some_and(|groups| groups.iter().any(|group| group == "system:nodes"));
        Ok(match is_node && username.strip_prefix("system:node:") == Some(&self.node_name) {
            true => AuthStatus::Accepted,
            false => AuthStatus::Mistaken { username },
        })
    }

    pub async fn version(&self) -> Result<Minor> {
        let info = self.call(&[], || self.client.apiserver_version()).await?.unwrap_or_default();
        Version::find(&info.git_version).map(Version::minor).ok_or_else(|| {
            Problem::new(
                "cannot tell the cluster's version",
                format!("the API server reports {:?}", info.git_version),
                "Check spec.cluster.apiServerEndpoint.",
            )
        })
    }

    pub async fn node(&self) -> Result<Option<Node>> {
        let nodes = self.nodes();
        Ok(self.call(&[404], || nodes.get(&self.node_name)).await?.ok().map(Node::from))
    }

    /// Whether a kubelet renews the node's Lease, as a live one does every ten seconds.
    pub async fn lease_is_renewed(&self) -> Result<bool> {
        let leases = kube::Api::<Lease>::namespaced(self.client.clone(), "kube-node-lease");
        let version = async || {
            let lease = self.call(&[404], || leases.get(&self.node_name)).await?;
            Result::<_>::Ok(lease.ok().and_then(|lease| lease.metadata.resource_version))
        };
        // A node may read its Lease, but not watch it.
        let first = version().await?;
        for _ in 0..12 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if version().await?.is_some_and(|now| Some(now) != first) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sets or, with `None`, removes labels. A Node that does not exist yet is left to kubelet,
    /// which creates it with the same labels.
    pub async fn set_labels(&self, labels: &BTreeMap<String, Option<String>>) -> Result<()> {
        self.patch(json!({"metadata": {"labels": labels}})).await
    }

    pub async fn annotate(&self, annotations: &[(&str, Option<String>)]) -> Result<()> {
        let annotations: BTreeMap<_, _> = annotations.iter().cloned().collect();
        self.patch(json!({"metadata": {"annotations": annotations}})).await
    }

    pub async fn cordon(&self, closed: bool) -> Result<()> {
        self.patch(json!({"spec": {"unschedulable": closed.then_some(true)}})).await
    }

    async fn patch(&self, change: serde_json::Value) -> Result<()> {
        let (nodes, options, patch) = (self.nodes(), PatchParams::default(), Patch::Merge(change));
        self.call(&[404], || nodes.patch(&self.node_name, &options, &patch)).await.map(drop)
    }

    /// One entry of a ConfigMap in `kube-system`. Empty if there is none that the node may read.
    pub async fn system_setting(&self, name: &str, key: &str) -> Result<String> {
        let all = kube::Api::<core::ConfigMap>::namespaced(self.client.clone(), "kube-system");
        let found = self.call(&[403, 404], || all.get(name)).await?.unwrap_or_default();
        Ok(found.data.and_then(|mut data| data.remove(key)).unwrap_or_default())
    }

    pub async fn service_address(&self, namespace: &str, name: &str) -> Result<Option<IpAddr>> {
        let all = kube::Api::<core::Service>::namespaced(self.client.clone(), namespace);
        let found = self.call(&[403, 404], || all.get(name)).await?.unwrap_or_default();
        Ok(found.spec.and_then(|spec| spec.cluster_ip?.parse().ok()))
    }

    /// Each `address:port` behind the `kubernetes` Service.
    pub async fn server_addresses(&self) -> Result<Vec<SocketAddr>> {
        let all = kube::Api::<core::Endpoints>::namespaced(self.client.clone(), "default");
        let subsets = self.call(&[], || all.get("kubernetes")).await?.unwrap_or_default().subsets;
        let addresses = |subset: core::EndpointSubset| {
            let port = subset.ports.iter().flatten().next().map_or(443, |port| port.port as u16);
            let listed = subset.addresses.into_iter().flatten();
            listed.filter_map(move |one| Some(SocketAddr::new(one.ip.parse().ok()?, port)))
        };
        Ok(subsets.into_iter().flatten().flat_map(addresses).collect())
    }

    /// Follows the Node over one connection, until `done` accepts it or the server ends the watch.
    /// `done` hears `None` while there is no Node.
    pub async fn follow(
        &self,
        mut done: impl FnMut(Option<&Node>) -> bool,
    ) -> Result<Option<Node>> {
        let (own, nodes) = (format!("metadata.name={}", self.node_name), self.nodes());
        let only_own = ListParams::default().fields(&own);
        let Ok(now) = self.call(&[], || nodes.list(&only_own)).await? else { return Ok(None) };
        let node = now.items.into_iter().next().map(Node::from);
        if done(node.as_ref()) {
            return Ok(node);
        }
        let since = now.metadata.resource_version.unwrap_or_default();
        let watch = async {
            let mut events =
                nodes.watch(&WatchParams::default().fields(&own), &since).await?.boxed();
            while let Some(event) = events.try_next().await? {
                let node = match event {
                    WatchEvent::Added(node) | WatchEvent::Modified(node) => Some(Node::from(node)),
                    WatchEvent::Deleted(_) => None,
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                    WatchEvent::Bookmark(_) => continue,
                };
                if done(node.as_ref()) {
                    return Ok(node);
                }
            }
            Ok(None)
        };
        // The server ends a watch after 290 s, so one that lasts longer has lost its connection.
        let watched = tokio::time::timeout(Duration::from_secs(310), watch).await;
        watched.unwrap_or(Ok(None)).map_err(|error| self.explain(error))
    }

    /// Follows the Node until `done` accepts it. It watches again after any break, so the caller
    /// sets the time limit; `done` also hears of each break.
    pub async fn watch(&self, mut done: impl FnMut(Result<&Node, Problem>) -> bool) -> Node {
        loop {
            match self.follow(|node| node.is_some_and(|node| done(Ok(node)))).await {
                Ok(Some(node)) => return node,
                Ok(None) => {}
                Err(problem) => drop(done(Err(problem))),
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}
