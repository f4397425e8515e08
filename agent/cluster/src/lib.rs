//! What a node asks of the Kubernetes API, within the rights of a node identity.

mod certificates;
mod node;
mod transport;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ListParams, Patch, PatchParams, PostParams, WatchEvent, WatchParams};
use model::cluster::Connection;
use model::{Minor, Problem, Result, Secret, Version};
use serde_json::json;

pub use self::certificates::Answer;
pub use self::node::{Node, Readiness};

/// Gives a bearer token for each request.
pub type Tokens = Arc<dyn Fn() -> BoxFuture<'static, Result<Secret>> + Send + Sync>;

const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// How the API server takes the node's token.
#[derive(Debug, PartialEq, Eq)]
pub enum Standing {
    Accepted,
    Unknown,
    /// Known, but not as this node.
    Mistaken {
        username: String,
    },
}

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    endpoint: String,
    node_name: String,
}

impl Api {
    pub fn new(connection: &Connection, node_name: &str, tokens: Tokens) -> Result<Self> {
        Ok(Self {
            client: transport::client(connection, tokens)?,
            endpoint: connection.endpoint.clone(),
            node_name: node_name.to_owned(),
        })
    }

    fn nodes(&self) -> kube::Api<core::Node> {
        kube::Api::all(self.client.clone())
    }

    fn explain(&self, error: kube::Error) -> Problem {
        let what = format!("the API server {} failed a request", self.endpoint);
        match error {
            kube::Error::Service(error) => match error.downcast::<Problem>() {
                Ok(problem) => *problem,
                Err(error) => Problem::new(what, error.to_string(), "Try again.").transient(),
            },
            kube::Error::Api(status) if status.code < 500 && status.code != 429 => Problem::new(
                what,
                format!("{} (HTTP {})", status.message, status.code),
                "Check that the node's role has an access entry of type HYBRID_LINUX.",
            ),
            error => {
                let cause = match error {
                    kube::Error::Api(status) => {
                        format!("{} (HTTP {})", status.message, status.code)
                    }
                    other => other.to_string(),
                };
                Problem::new(what, cause, "Check the cluster's health, then try again.").transient()
            }
        }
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

    pub async fn standing(&self) -> Result<Standing> {
        let reviews = kube::Api::<SelfSubjectReview>::all(self.client.clone());
        let (options, question) = (PostParams::default(), SelfSubjectReview::default());
        let user = match self.call(&[401, 404], || reviews.create(&options, &question)).await? {
            Err(401) => return Ok(Standing::Unknown),
            // Before 1.28 there is no such review, and getting this far has to do.
            Err(_) => return Ok(Standing::Accepted),
            Ok(review) => review.status.and_then(|status| status.user_info).unwrap_or_default(),
        };
        let username = user.username.unwrap_or_default();
        let is_node =
            user.groups.is_some_and(|groups| groups.iter().any(|group| group == "system:nodes"));
        Ok(match is_node && username.strip_prefix("system:node:") == Some(&self.node_name) {
            true => Standing::Accepted,
            false => Standing::Mistaken { username },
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

    /// Sets or, with `None`, removes a label. A Node that does not exist yet is left to kubelet,
    /// which creates it with the same labels.
    pub async fn label(&self, key: &str, value: Option<&str>) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"labels": BTreeMap::from([(key, value)])}}));
        let (nodes, options) = (self.nodes(), PatchParams::default());
        self.call(&[404], || nodes.patch(&self.node_name, &options, &patch)).await.map(drop)
    }

    /// Follows the Node until `done` accepts it. It watches again after any break, so the caller
    /// sets the time limit; `done` also hears of each break.
    pub async fn watch(&self, mut done: impl FnMut(Result<&Node, Problem>) -> bool) -> Node {
        let own = format!("metadata.name={}", self.node_name);
        let nodes = self.nodes();
        loop {
            let follow = async {
                let now = nodes.list(&ListParams::default().fields(&own)).await?;
                if let Some(node) =
                    now.items.into_iter().map(Node::from).find(|node| done(Ok(node)))
                {
                    return Ok(Some(node));
                }
                let since = now.metadata.resource_version.unwrap_or_default();
                let mut events =
                    nodes.watch(&WatchParams::default().fields(&own), &since).await?.boxed();
                while let Some(event) = events.try_next().await? {
                    match event {
                        WatchEvent::Added(node) | WatchEvent::Modified(node) => {
                            let node = Node::from(node);
                            if done(Ok(&node)) {
                                return Ok(Some(node));
                            }
                        }
                        WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                        WatchEvent::Deleted(_) | WatchEvent::Bookmark(_) => {}
                    }
                }
                Ok(None)
            };
            match follow.await {
                Ok(Some(node)) => return node,
                Ok(None) => {}
                Err(error) => drop(done(Err(self.explain(error)))),
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}
