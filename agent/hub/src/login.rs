//! The hub's login to the cluster: by kubeconfig, by its AWS role, or by its pod's service account.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cluster::{Tokens, admin};
use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use model::config::HubConfig;
use model::{Problem, Result, Secret};
use overlay::lock;

use crate::account::Account;
use crate::api::NAMESPACE;

/// The cluster's authority may change, so the login is made anew: soon after a failure, else hourly.
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const AT_LEAST: Duration = Duration::from_secs(3600);
/// The API server asks STS about each new token.
const TOKEN_USE: SignedDuration = SignedDuration::from_mins(3);

#[derive(Clone)]
enum Means {
    Kubeconfig(String),
    Role(Arc<Account>),
    ServiceAccount,
}

pub struct Login {
    pub client: kube::Client,
    pub endpoint: http::Uri,
    pub proxy: Option<host::net::ClusterProxy>,
}

fn failed(cause: impl ToString) -> Problem {
    Problem::new(
        "the hub cannot log in to the cluster",
        cause.to_string(),
        "Set spec.cluster.name and .region to use the hub's AWS role, or .kubeconfig to a working kubeconfig.",
    )
}

impl Login {
    pub async fn open(config: &HubConfig, account: Option<&Arc<Account>>) -> Result<Self> {
        let means = match (&config.kubeconfig, account) {
            (Some(path), _) => Means::Kubeconfig(path.clone()),
            (None, Some(account)) => Means::Role(account.clone()),
            (None, None) => Means::ServiceAccount,
        };
        let Self { client, endpoint, proxy } = means.log_in().await?;
        let current = Arc::new(Mutex::new((client, Instant::now())));
        let service = tower::service_fn(move |request| {
            let (current, means) = (current.clone(), means.clone());
            async move {
                let client = lock(&current).0.clone();
                let result = client.send(request).await;
                let since = &mut lock(&current).1;
                if since.elapsed() > if result.is_ok() { AT_LEAST } else { AFTER_FAILURE } {
                    *since = Instant::now();
                    tokio::spawn(means.renew(current.clone()));
                }
                result
            }
        });
        Ok(Self { client: kube::Client::new(service, NAMESPACE), endpoint, proxy })
    }
}

impl Means {
    async fn log_in(&self) -> Result<Login> {
        let settings = match self {
            Self::Kubeconfig(path) => admin::settings(Some(path), None).await.map_err(failed)?,
            Self::ServiceAccount => kube::Config::incluster().map_err(failed)?,
            Self::Role(account) => {
                let description = account.describe().await?;
                let (ca, endpoint) = (description.authority().zip(description.endpoint))
                    .ok_or_else(|| failed("EKS reports no endpoint for it yet"))?;
                let client = admin::with_tokens(&endpoint, &ca, None, tokens(account.clone()))?;
                return Ok(Login {
                    client,
                    endpoint: endpoint.parse().map_err(failed)?,
                    proxy: None,
                });
            }
        };
        let client = admin::client(&settings, NAMESPACE).map_err(failed)?;
        let proxy = admin::proxy_of(&settings).map_err(failed)?;
        Ok(Login { client, endpoint: settings.cluster_url, proxy })
    }

    async fn renew(self, current: Arc<Mutex<(kube::Client, Instant)>>) {
        match self.log_in().await {
            Ok(login) => lock(&current).0 = login.client,
            Err(problem) => tracing::debug!("{}", problem.one_line()),
        }
    }
}

fn tokens(account: Arc<Account>) -> Tokens {
    let kept: Arc<Mutex<Option<(Secret, Timestamp)>>> = Arc::default();
    Arc::new(move || {
        let (account, kept, now) = (account.clone(), kept.clone(), Timestamp::now());
        async move {
            let is_fresh = |(_, made): &(_, Timestamp)| (*made..*made + TOKEN_USE).contains(&now);
            if let Some((token, _)) = lock(&kept).clone().filter(is_fresh) {
                return Ok(token);
            }
            let (cluster, credentials) = (&account.cluster, account.credentials().await?);
            let token = aws::sts::eks_token(&cluster.name, &cluster.region, &credentials, now)?;
            *lock(&kept) = Some((token.clone(), now));
            Ok(token)
        }
        .boxed()
    })
}
