//! The cluster as an administrator reaches it.

use std::collections::BTreeMap;
use std::fmt::Debug;

use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use model::workload::Workload;
use model::{Minor, Problem, Result, Version};
use net::ProxyConfig;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::Node;
use crate::api_error::ErrorText;
use crate::kubeconfig::settings;
use crate::transport::{ClientAuth, TokenSource, from_settings, with_auth};

const PAGE_SIZE: u32 = 500;

/// Changes to a Node's annotations. `None` removes one.
pub type Annotations = Vec<(&'static str, Option<String>)>;

pub struct Admin {
    pub client: kube::Client,
    nodes: kube::Api<core::Node>,
}

fn explain(error: kube::Error) -> Problem {
    let text = ErrorText {
        refused: "the cluster refused a request",
        unreachable: Some("cannot reach the cluster"),
        credentials_fix: "Renew the credentials in the kubeconfig. With --cluster, give your IAM principal an access entry.",
        request_fix: "Check the arguments, and that you have the RBAC permission for it.",
    };
    text.explain(error)
}

pub(crate) async fn call<T, F: Future<Output = kube::Result<T>>>(
    request: impl Fn() -> F,
) -> Result<T> {
    net::retrying(|| async { request().await.map_err(explain) }).await
}

/// Reads a list page by page, and keeps only what `convert` makes of each object.
async fn list<K: Clone + Debug + DeserializeOwned, T>(
    api: &kube::Api<K>,
    options: ListParams,
    convert: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>> {
    let mut options = options.limit(PAGE_SIZE);
    let mut all = Vec::new();
    loop {
        let page = call(|| api.list(&options)).await?;
        all.extend(page.items.into_iter().filter_map(&convert));
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => options = options.continue_token(&token),
            None => return Ok(all),
        }
    }
}

impl Admin {
    pub async fn connect(
        path: Option<&str>,
        context: Option<String>,
        proxy: &ProxyConfig,
    ) -> Result<Self> {
        let client = settings(path, context)
            .await
            .and_then(|settings| from_settings(&settings, "default", proxy));
        let client = client.map_err(|cause| {
            Problem::new(
                "cannot use the kubeconfig",
                cause,
                "Name a working one with --kubeconfig.",
            )
        })?;
        Ok(Self::new(client))
    }

    pub fn with_tokens(
        endpoint: &str,
        ca: &str,
        tokens: TokenSource,
        proxy: &ProxyConfig,
    ) -> Result<Self> {
        with_auth(endpoint, ca, None, ClientAuth::Tokens(tokens), proxy).map(Self::new)
    }

    pub fn new(client: kube::Client) -> Self {
        Self { nodes: kube::Api::all(client.clone()), client }
    }

    /// Whether the caller may do everything. Credentials that the cluster rejects may not.
    pub async fn is_administrator(&self) -> Result<bool> {
        let any = || Some("*".to_owned());
        let everything =
            ResourceAttributes { group: any(), resource: any(), verb: any(), ..Default::default() };
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(everything);
        let reviews = kube::Api::<SelfSubjectAccessReview>::all(self.client.clone());
        call(|| async {
            match reviews.create(&PostParams::default(), &review).await {
                Err(kube::Error::Api(status)) if matches!(status.code, 401 | 403) => Ok(false),
                answer => Ok(answer?.status.is_some_and(|status| status.allowed)),
            }
        })
        .await
    }

    /// In the order of their names.
    pub async fn nodes(&self, selector: &str) -> Result<Vec<Node>> {
        let chosen = ListParams::default().labels(selector);
        let mut nodes = list(&self.nodes, chosen, |node| Some(Node::from(node))).await?;
        nodes.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(nodes)
    }

    /// By node, when its kubelet last renewed its Lease. Empty for whoever may not list those.
    pub async fn lease_times(&self) -> BTreeMap<String, Timestamp> {
        let leases = kube::Api::<Lease>::namespaced(self.client.clone(), "kube-node-lease");
        let renewal = |lease: Lease| Some((lease.metadata.name?, lease.spec?.renew_time?.0));
        let times = list(&leases, ListParams::default(), renewal).await;
        let times = times.inspect_err(|problem| tracing::debug!("{}", problem.one_line()));
        times.unwrap_or_default().into_iter().collect()
    }

    /// The pods that a drain of this node would evict.
    pub async fn workloads(&self, node: &str) -> Result<Vec<Workload>> {
        let there = ListParams::default().fields(&format!("spec.nodeName={node}"));
        list(
            &kube::Api::<core::Pod>::all(self.client.clone()),
            there,
            crate::pods::unended_workload,
        )
        .await
    }

    pub async fn version(&self) -> Result<Minor> {
        let reported = call(|| self.client.apiserver_version()).await?.git_version;
        Version::find(&reported).map(Version::minor).ok_or_else(|| {
            let cause = format!("the API server reports {reported:?}");
            Problem::new("cannot tell the cluster's version", cause, "Check the kubeconfig.")
        })
    }

    pub async fn node(&self, name: &str) -> Result<Option<Node>> {
        Ok(call(|| self.nodes.get_opt(name)).await?.map(Node::from))
    }

    pub async fn annotate(&self, name: &str, annotations: &[(&str, Option<String>)]) -> Result<()> {
        let annotations: BTreeMap<_, _> = annotations.iter().cloned().collect();
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        let options = PatchParams::default();
        call(|| self.nodes.patch(name, &options, &patch)).await.map(drop)
    }

    /// Reads the Node and makes the changes that `decide` wants, unless the Node has been written
    /// meanwhile; `decide` is then asked again. Gives the Node as it is afterwards.
    pub async fn annotate_if(
        &self,
        name: &str,
        decide: impl Fn(&Node) -> Annotations,
    ) -> Result<Option<Node>> {
        call(|| async {
            let Some(found) = self.nodes.get_opt(name).await? else { return Ok(None) };
            let version = found.metadata.resource_version.clone();
            let node = Node::from(found);
            let annotations = BTreeMap::from_iter(decide(&node));
            if annotations.is_empty() {
                return Ok(Some(node));
            }
            let change =
                json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
            let patched =
                self.nodes.patch(name, &PatchParams::default(), &Patch::Merge(change)).await?;
            Ok(Some(patched.into()))
        })
        .await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let options = DeleteParams::default();
        call(|| async {
            match self.nodes.delete(name, &options).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
                result => result.map(drop),
            }
        })
        .await
    }
}
