//! The client that a node reads and changes its own objects with.

use std::collections::BTreeMap;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ListParams, Patch, PatchParams, PostParams, WatchEvent, WatchParams};
use model::cluster::Connection;
use model::{Minor, Problem, Result, Version};
use net::{ApiRoute, ProxyConfig};
use serde_json::json;

use crate::api_error::ErrorText;
use crate::node::Node;
use crate::transport::{self, ClientAuth};

/// Somebody is waiting for the Node, so the delay stays short. Jitter adds up to as much again.
const REWATCH: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times()
    .with_jitter();

const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// How the API server takes the node's token.
#[derive(Debug, PartialEq, Eq)]
pub enum AuthStatus {
    Accepted,
    Unknown,
    /// Known, but not as this node.
    WrongIdentity {
        username: String,
    },
}

#[derive(Clone)]
pub struct NodeClient {
    pub(crate) client: kube::Client,
    endpoint: String,
    pub(crate) node_name: String,
    /// For a request that is refused.
    rbac_fix: &'static str,
}

impl NodeClient {
    pub fn new(
        connection: &Connection,
        route: Option<&ApiRoute>,
        node_name: &str,
        auth: ClientAuth,
        proxy: &ProxyConfig,
    ) -> Result<Self> {
        Ok(Self {
            rbac_fix: match auth {
                ClientAuth::Tokens(_) => {
                    "Check that the node's role has an access entry of type HYBRID_LINUX."
                }
                ClientAuth::Certificate(_) => "`nodegraft debug` checks the node's certificate.",
            },
            client: transport::with_auth(&connection.endpoint, &connection.ca, route, auth, proxy)?,
            endpoint: connection.endpoint.clone(),
            node_name: node_name.to_owned(),
        })
    }

    pub(crate) fn nodes(&self) -> kube::Api<core::Node> {
        kube::Api::all(self.client.clone())
    }

    pub(crate) fn explain(&self, error: kube::Error) -> Problem {
        let text = ErrorText {
            refused: &format!("the API server {} failed a request", self.endpoint),
            unreachable: None,
            credentials_fix: self.rbac_fix,
            request_fix: self.rbac_fix,
        };
        text.explain(error)
    }

    /// Makes a call with retries. An HTTP status among `expected` is an answer, not a failure.
    pub(crate) async fn call<T, F>(
        &self,
        expected: &[u16],
        request: impl Fn() -> F,
    ) -> Result<Result<T, u16>>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let answered = net::retrying(|| async {
            match tokio::time::timeout(CALL_TIMEOUT, request()).await {
                Ok(Ok(value)) => Ok(Some(Ok(value))),
                Ok(Err(kube::Error::Api(status))) if expected.contains(&status.code) => {
                    Ok(Some(Err(status.code)))
                }
                Ok(Err(error)) => Err(self.explain(error)),
                // It has taken too long already to be tried again here.
                Err(_) => Ok(None),
            }
        });
        answered.await?.ok_or_else(|| {
            let problem = Problem::new(
                format!("the API server {} does not answer", self.endpoint),
                format!("a request took more than {} s", CALL_TIMEOUT.as_secs()),
                "Check the cluster's health, and the link to it.",
            );
            problem.transient()
        })
    }

    pub async fn auth_status(&self) -> Result<AuthStatus> {
        let reviews = kube::Api::<SelfSubjectReview>::all(self.client.clone());
        let options = PostParams::default();
        let review = SelfSubjectReview::default();
        let user = match self.call(&[401, 403, 404], || reviews.create(&options, &review)).await? {
            Err(401 | 403) => return Ok(AuthStatus::Unknown),
            // Before 1.28 there is no such review, and getting this far has to do.
            Err(_) => return Ok(AuthStatus::Accepted),
            Ok(review) => review.status.and_then(|status| status.user_info).unwrap_or_default(),
        };
        let username = user.username.unwrap_or_default();
        let is_node =
            user.groups.is_some_and(|groups| groups.iter().any(|group| group == "system:nodes"));
        if is_node && username.strip_prefix("system:node:") == Some(&self.node_name) {
            Ok(AuthStatus::Accepted)
        } else {
            Ok(AuthStatus::WrongIdentity { username })
        }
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

    pub async fn cordon(&self, unschedulable: bool) -> Result<()> {
        let value = if unschedulable { json!(true) } else { json!(null) };
        self.patch(json!({"spec": {"unschedulable": value}})).await
    }

    pub(crate) async fn patch(&self, change: serde_json::Value) -> Result<()> {
        let nodes = self.nodes();
        let options = PatchParams::default();
        let patch = Patch::Merge(change);
        self.call(&[404], || nodes.patch(&self.node_name, &options, &patch)).await.map(drop)
    }

    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Any object or list, by its path. `None` if it does not exist.
    pub async fn get_json(&self, path: &str) -> Result<Option<serde_json::Value>> {
        let get = || async {
            let request = http::Request::get(path).body(Vec::new());
            self.client.request(request.map_err(kube::Error::HttpError)?).await
        };
        Ok(self.call(&[404], get).await?.ok())
    }

    /// One entry of a ConfigMap in `kube-system`. Empty if there is none that the node may read.
    pub async fn system_setting(&self, name: &str, key: &str) -> Result<String> {
        let all = kube::Api::<core::ConfigMap>::namespaced(self.client.clone(), "kube-system");
        let found = self.call(&[403, 404], || all.get(name)).await?.unwrap_or_default();
        Ok(found.data.and_then(|mut data| data.remove(key)).unwrap_or_default())
    }

    /// Follows the Node over one connection, until `done` accepts it or the server ends the watch.
    /// `done` is given `None` while there is no Node.
    pub async fn follow(
        &self,
        mut done: impl FnMut(Option<&Node>) -> bool,
    ) -> Result<Option<Node>> {
        let own = format!("metadata.name={}", self.node_name);
        let nodes = self.nodes();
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
    /// sets the time limit; `done` is also told of each break.
    pub async fn watch(&self, mut done: impl FnMut(Result<&Node, Problem>) -> bool) -> Node {
        let mut delays = REWATCH.build();
        loop {
            match self.follow(|node| node.is_some_and(|node| done(Ok(node)))).await {
                Ok(Some(node)) => return node,
                Ok(None) => {}
                Err(problem) => drop(done(Err(problem))),
            }
            tokio::time::sleep(delays.next().unwrap_or_default()).await;
        }
    }
}
