//! The hub's client of the cluster. It authenticates by kubeconfig, by its IAM role, or by its pod's
//! service account.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::FutureExt;
use model::config::HubConfig;
use model::{Problem, Result};
use net::{ClusterProxy, ProxyConfig};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::api::NAMESPACE;
use super::aws_role::AwsRole;
use crate::kubeconfig;
use crate::transport::{self, ClientAuth, TokenSource};

/// The cluster's CA may change, so the client is built anew: soon after a failure, else hourly.
const RELOAD_AFTER_FAILURE: Duration = Duration::from_secs(10);
const RELOAD_INTERVAL: Duration = Duration::from_secs(3600);

pub struct HubClient {
    pub client: kube::Client,
    pub endpoint: http::Uri,
    pub proxy: Option<ClusterProxy>,
}

enum CredentialSource {
    Kubeconfig(String),
    Role(Arc<AwsRole>),
    ServiceAccount,
}

struct Reloading {
    source: CredentialSource,
    machine_proxy: ProxyConfig,
    client: ArcSwap<kube::Client>,
    loaded_at: Mutex<Instant>,
}

fn no_credentials(cause: impl ToString) -> Problem {
    Problem::new(
        "the hub has no usable credentials for the cluster",
        cause.to_string(),
        "Set spec.cluster.name and .region to use the hub's AWS role, or .kubeconfig to a working kubeconfig.",
    )
}

impl HubClient {
    pub async fn connect(
        config: &HubConfig,
        role: Option<&Arc<AwsRole>>,
        machine_proxy: &ProxyConfig,
    ) -> Result<Self> {
        Self::open(config.kubeconfig.as_deref(), role, machine_proxy).await
    }

    /// Takes the first of the two that is given, and else the pod's service account.
    pub async fn open(
        kubeconfig: Option<&str>,
        role: Option<&Arc<AwsRole>>,
        machine_proxy: &ProxyConfig,
    ) -> Result<Self> {
        let source = match (kubeconfig, role) {
            (Some(path), _) => CredentialSource::Kubeconfig(path.into()),
            (None, Some(role)) => CredentialSource::Role(role.clone()),
            (None, None) => CredentialSource::ServiceAccount,
        };
        let Self { client, endpoint, proxy } = source.load(machine_proxy).await?;
        let reloading = Arc::new(Reloading {
            source,
            machine_proxy: machine_proxy.clone(),
            client: ArcSwap::from_pointee(client),
            loaded_at: Mutex::new(Instant::now()),
        });
        let service = tower::service_fn(move |request| {
            let reloading = reloading.clone();
            async move {
                let result = reloading.client.load_full().send(request).await;
                let max_age = if result.is_ok() { RELOAD_INTERVAL } else { RELOAD_AFTER_FAILURE };
                reloading.reload_if_older_than(max_age).await;
                result
            }
        });
        Ok(Self { client: kube::Client::new(service, NAMESPACE), endpoint, proxy })
    }
}

impl Reloading {
    async fn reload_if_older_than(self: &Arc<Self>, max_age: Duration) {
        let mut loaded_at = self.loaded_at.lock().await;
        if loaded_at.elapsed() > max_age {
            *loaded_at = Instant::now();
            tokio::spawn(self.clone().reload());
        }
    }

    async fn reload(self: Arc<Self>) {
        match self.source.load(&self.machine_proxy).await {
            Ok(loaded) => self.client.store(loaded.client.into()),
            Err(problem) => tracing::debug!("{}", problem.one_line()),
        }
    }
}

impl CredentialSource {
    async fn load(&self, machine_proxy: &ProxyConfig) -> Result<HubClient> {
        let settings = match self {
            Self::Kubeconfig(path) => {
                kubeconfig::settings(Some(path), None).await.map_err(no_credentials)?
            }
            Self::ServiceAccount => kube::Config::incluster().map_err(no_credentials)?,
            Self::Role(role) => return with_role(role).await,
        };
        let client = transport::from_settings(&settings, NAMESPACE, machine_proxy)
            .map_err(no_credentials)?;
        let proxy = transport::proxy_of(&settings).map_err(no_credentials)?;
        Ok(HubClient { client, endpoint: settings.cluster_url, proxy })
    }
}

async fn with_role(role: &Arc<AwsRole>) -> Result<HubClient> {
    let description = role.describe_cluster().await?;
    let (ca, endpoint) = (description.ca_pem().zip(description.endpoint))
        .ok_or_else(|| no_credentials("EKS reports no endpoint for it yet"))?;
    let proxy = role.http.proxy();
    let role = role.clone();
    let tokens: TokenSource = Arc::new(move || {
        let role = role.clone();
        async move { role.token().await }.boxed()
    });
    let client = transport::with_auth(&endpoint, &ca, None, ClientAuth::Tokens(tokens), proxy)?;
    Ok(HubClient { client, endpoint: endpoint.parse().map_err(no_credentials)?, proxy: None })
}
