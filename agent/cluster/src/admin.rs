//! The cluster as an administrator reaches it.

use std::collections::BTreeMap;

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use model::{Problem, Result};
use net::ProxyConfig;
use serde_json::json;

use crate::Node;
use crate::api_error::ErrorText;
use crate::kubeconfig::settings;
use crate::transport::{ClientAuth, TokenSource, from_settings, with_auth};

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
        let list = call(|| self.nodes.list(&chosen)).await?;
        let mut nodes: Vec<Node> = list.into_iter().map(Node::from).collect();
        nodes.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(nodes)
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
