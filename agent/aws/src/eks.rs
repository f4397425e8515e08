//! The two EKS calls that a node role may make.

use ipnet::IpNet;
use model::config;
use net::Http;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::signing::{self, Scope, encode};
use crate::{Credentials, Error, transport};

/// A cluster that is still being created lacks most of these.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterDescription {
    pub arn: Option<String>,
    /// Of Kubernetes, such as `1.34`.
    pub version: Option<String>,
    pub status: Option<String>,
    pub endpoint: Option<String>,
    pub certificate_authority: Option<CertificateAuthority>,
    pub kubernetes_network_config: Option<NetworkConfig>,
    pub remote_network_config: Option<RemoteNetworkConfig>,
    pub resources_vpc_config: Option<VpcConfig>,
    pub access_config: Option<AccessConfig>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct VpcConfig {
    pub vpc_id: Option<String>,
    /// EKS may put the API server's interfaces in any of these.
    pub subnet_ids: Vec<String>,
    pub cluster_security_group_id: Option<String>,
    pub endpoint_public_access: bool,
    pub endpoint_private_access: bool,
    pub public_access_cidrs: Vec<String>,
}

impl VpcConfig {
    /// Whether the public endpoint answers some addresses and not others.
    pub fn restricts_public_access(&self) -> bool {
        let listed = &self.public_access_cidrs;
        self.endpoint_public_access
            && !listed.is_empty()
            && !listed.iter().any(|cidr| cidr == "0.0.0.0/0")
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AccessConfig {
    /// `API`, `API_AND_CONFIG_MAP` or `CONFIG_MAP`.
    pub authentication_mode: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct CertificateAuthority {
    pub data: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    pub service_ipv4_cidr: Option<String>,
    pub service_ipv6_cidr: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RemoteNetworkConfig {
    remote_node_networks: Option<Vec<RemoteNetwork>>,
    remote_pod_networks: Option<Vec<RemoteNetwork>>,
}

impl ClusterDescription {
    /// Those of nodes, and those of pods.
    pub fn remote_networks(&self) -> [Vec<IpNet>; 2] {
        let config = self.remote_network_config.iter();
        let of = |pick: fn(&RemoteNetworkConfig) -> &Option<Vec<RemoteNetwork>>| {
            let cidrs = config.clone().flat_map(pick).flatten().flat_map(|network| &network.cidrs);
            cidrs.flatten().filter_map(|cidr| cidr.parse().ok()).collect()
        };
        [of(|all| &all.remote_node_networks), of(|all| &all.remote_pod_networks)]
    }

    pub fn ca_pem(&self) -> Option<String> {
        config::certificate_authority(self.certificate_authority.as_ref()?.data.as_ref()?).ok()
    }
}

#[derive(Debug, Deserialize)]
struct RemoteNetwork {
    cidrs: Option<Vec<String>>,
}

pub struct Eks<'a> {
    pub http: &'a Http,
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

impl Eks<'_> {
    /// Repeated after a transient failure, so a call that changes something needs a request token.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        action: &'static str,
        (method, path): (http::Method, &str),
        body: Option<Value>,
    ) -> Result<T, Error> {
        let host = crate::endpoint::host("eks", self.region)?;
        let headers = Vec::from_iter(body.iter().map(|_| ("content-type", "application/json")));
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        transport::call(self.http, action, || {
            let request =
                transport::request(method.clone(), &host, path, &headers, body.clone().into())?;
            signing::with_role(
                request,
                Scope { service: "eks", region: self.region },
                self.credentials,
            )
        })
        .await
    }

    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
    ) -> Result<T, Error> {
        self.call(action, (http::Method::GET, path), None).await
    }

    pub async fn describe_cluster(&self, name: &str) -> Result<ClusterDescription, Error> {
        #[derive(Deserialize)]
        struct DescribeClusterResponse {
            cluster: ClusterDescription,
        }
        let reply: DescribeClusterResponse =
            self.get("eks:DescribeCluster", &format!("/clusters/{}", encode(name))).await?;
        Ok(reply.cluster)
    }

    /// The ARNs of the principals that have an access entry.
    pub async fn access_entries(&self, cluster: &str) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            access_entries: Option<Vec<String>>,
            next_token: Option<String>,
        }
        let mut principals = Vec::new();
        let mut from = String::new();
        loop {
            let path = format!("/clusters/{}/access-entries?maxResults=100{from}", encode(cluster));
            let page: Page = self.get("eks:ListAccessEntries", &path).await?;
            principals.extend(page.access_entries.unwrap_or_default());
            match page.next_token.filter(|token| !token.is_empty()) {
                Some(token) => from = format!("&nextToken={}", encode(&token)),
                None => return Ok(principals),
            }
        }
    }
}
