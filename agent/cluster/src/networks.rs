//! The addresses that a cluster uses, as far as its API tells.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use model::Result;
use model::components::overlay;

use crate::Node;
use crate::admin::{Admin, call};
use crate::api_error::status_code;

/// The overlay's own nodes and pods are left out.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterNetworks {
    pub services: Vec<Ipv4Net>,
    pub pods: Vec<Ipv4Net>,
    /// Of the API servers and the nodes.
    pub hosts: Vec<Ipv4Addr>,
}

fn only_v4(cidrs: Vec<IpNet>) -> Vec<Ipv4Net> {
    let v4 = |cidr| if let IpNet::V4(v4) = cidr { Some(v4) } else { None };
    cidrs.into_iter().filter_map(v4).collect()
}

/// Where a range is not published, one of the usual size around an address in it.
fn around(address: &str, prefix_length: u8) -> Option<Ipv4Net> {
    Some(Ipv4Net::new(address.parse().ok()?, prefix_length).ok()?.trunc())
}

impl Admin {
    pub async fn networks(&self) -> Result<ClusterNetworks> {
        let kubeadm = self.setting("kube-system", "kubeadm-config", "ClusterConfiguration").await?;
        let [mut services, mut pods] = model::cluster::kubeadm_cidrs(&kubeadm).map(only_v4);
        services.extend(self.service_cidrs().await?);
        if services.is_empty() {
            let all = Api::<core::Service>::namespaced(self.client.clone(), "default");
            let own = call(|| all.get("kubernetes")).await?;
            services.extend(own.spec.and_then(|spec| around(&spec.cluster_ip?, 12)));
        }
        let mut nodes = self.nodes("").await?;
        nodes.retain(|node| !overlay::is_marked(&node.labels, &node.annotations));
        if pods.is_empty() {
            pods = self.system_pod_ranges(&nodes).await?;
        }
        let mut hosts = self.api_server_addresses().await?;
        hosts.extend(
            nodes.iter().filter_map(|node| node.address?.to_string().parse::<Ipv4Addr>().ok()),
        );
        Ok(ClusterNetworks {
            services: Ipv4Net::aggregate(&services),
            pods: Ipv4Net::aggregate(&pods),
            hosts,
        })
    }

    /// Kubernetes serves these from 1.33 on.
    async fn service_cidrs(&self) -> Result<Vec<Ipv4Net>> {
        let kind = GroupVersionKind::gvk("networking.k8s.io", "v1", "ServiceCIDR");
        let all =
            Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::from_gvk(&kind));
        let listed = call(|| async {
            match all.list(&ListParams::default()).await {
                Err(error) if status_code(&error) == Some(404) => Ok(Vec::new()),
                listed => listed.map(|list| list.items),
            }
        })
        .await?;
        let cidrs = listed.iter().filter_map(|one| one.data["spec"]["cidrs"].as_array()).flatten();
        Ok(cidrs.filter_map(|cidr| cidr.as_str()?.parse().ok()).collect())
    }

    /// Not every CNI uses the Nodes' pod CIDRs, and the cluster's DNS runs here.
    async fn system_pod_ranges(&self, nodes: &[Node]) -> Result<Vec<Ipv4Net>> {
        let all = Api::<core::Pod>::namespaced(self.client.clone(), "kube-system");
        let everything = ListParams::default();
        let range = |pod: core::Pod| {
            let spec = pod.spec.filter(|spec| spec.host_network != Some(true))?;
            nodes.iter().find(|node| Some(&node.name) == spec.node_name.as_ref())?;
            around(&pod.status?.pod_ip?, 16)
        };
        Ok(call(|| all.list(&everything)).await?.into_iter().filter_map(range).collect())
    }

    async fn api_server_addresses(&self) -> Result<Vec<Ipv4Addr>> {
        let all = Api::<EndpointSlice>::namespaced(self.client.clone(), "default");
        let slice = call(|| all.get_opt("kubernetes")).await?;
        let endpoints =
            serde_json::json!(slice)["endpoints"].as_array().cloned().unwrap_or_default();
        Ok(endpoints.iter().filter_map(|one| one["addresses"][0].as_str()?.parse().ok()).collect())
    }
}
