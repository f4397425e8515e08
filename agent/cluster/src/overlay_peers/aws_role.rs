//! The IAM role of a hub whose cluster is in EKS.

use std::sync::Arc;

use aws::Credentials;
use aws::eks::{ClusterDescription, Eks};
use jiff::{SignedDuration, Timestamp};
use model::config::{EksCluster, HubConfig};
use model::{Problem, Result, Secret};
use net::{Http, ProxyConfig};
use tokio::sync::Mutex;

/// EC2 offers new credentials five minutes before the old ones expire.
const RENEW_BEFORE: SignedDuration = SignedDuration::from_mins(4);
/// The API server asks STS about each new token.
const TOKEN_REUSE: SignedDuration = SignedDuration::from_mins(3);

pub struct AwsRole {
    pub cluster: EksCluster,
    pub http: Http,
    credentials: Mutex<Option<Credentials>>,
    /// With the time at which it was made.
    token: Mutex<Option<(Secret, Timestamp)>>,
}

impl AwsRole {
    /// `None` unless the configuration names an EKS cluster.
    pub fn of(config: &HubConfig, proxy: &ProxyConfig) -> Result<Option<Arc<Self>>> {
        let Some(cluster) = config.eks.clone() else { return Ok(None) };
        Ok(Some(Arc::new(Self {
            cluster,
            http: Http::public(proxy)?,
            credentials: Mutex::default(),
            token: Mutex::default(),
        })))
    }

    pub fn explain(error: aws::Error) -> Problem {
        error.explained_to("hub")
    }

    /// What the environment names beats the instance's role.
    pub async fn credentials(&self) -> Result<Credentials> {
        let mut cached = self.credentials.lock().await;
        if let Some(credentials) = &*cached
            && Timestamp::now() + RENEW_BEFORE < credentials.expires
        {
            return Ok(credentials.clone());
        }
        let fresh =
            match aws::workstation::from_environment(&self.http, &self.cluster.region).await? {
                Some(credentials) => credentials,
                None => aws::instance::credentials().await?,
            };
        Ok(cached.insert(fresh).clone())
    }

    /// A bearer token for the cluster's API server.
    pub(super) async fn token(&self) -> Result<Secret> {
        let mut cached = self.token.lock().await;
        let now = Timestamp::now();
        if let Some((token, made)) = &*cached
            && (*made..*made + TOKEN_REUSE).contains(&now)
        {
            return Ok(token.clone());
        }
        let EksCluster { name, region } = &self.cluster;
        let token = aws::sts::eks_token(name, region, &self.credentials().await?, now)?;
        *cached = Some((token.clone(), now));
        Ok(token)
    }

    pub async fn describe_cluster(&self) -> Result<ClusterDescription> {
        let EksCluster { name, region } = &self.cluster;
        let credentials = &self.credentials().await?;
        let described = Eks { http: &self.http, region, credentials }.describe_cluster(name).await;
        described.map_err(|error| match error {
            aws::Error::Refused(refusal) if refusal.status == 404 => Problem::new(
                format!("cannot find the cluster {name} in {region}"),
                refusal.detail(),
                "Check spec.cluster.name and .region.",
            ),
            error => Self::explain(error),
        })
    }

    pub async fn arn(&self) -> Result<String> {
        let credentials = self.credentials().await?;
        let caller = aws::sts::caller(&self.http, &self.cluster.region, &credentials).await;
        Ok(caller.map_err(Self::explain)?.role_arn())
    }
}
