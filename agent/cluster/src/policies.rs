//! What an administrator reads to judge one connection by the NetworkPolicies.

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::{Namespace, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use model::Result;
use netpol::Name;
use netpol::explain::PolicySet;
use netpol::pod::{self, ApiPod};
use netpol::policy::Policy;

use crate::admin::{Admin, call};

impl Admin {
    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<ApiPod>> {
        let pods = Api::namespaced_with(self.client.clone(), namespace, &pod::api_resource());
        call(|| pods.get_opt(name)).await
    }

    /// Those that have finished, and those on their node's network, are among them.
    pub async fn pods_at(&self, address: Ipv4Addr) -> Result<Vec<ApiPod>> {
        let pods = Api::all_with(self.client.clone(), &pod::api_resource());
        let at_address = ListParams::default().fields(&format!("status.podIP={address}"));
        Ok(call(|| pods.list(&at_address)).await?.items)
    }

    pub async fn service_at(&self, address: Ipv4Addr) -> Result<Option<Name>> {
        let services = Api::<Service>::all(self.client.clone());
        let all = ListParams::default();
        let has_address = |service: &Service| {
            let addresses = service.spec.iter().flat_map(|spec| spec.cluster_ips.iter().flatten());
            addresses.into_iter().any(|text| text.parse() == Ok(address))
        };
        let found = call(|| services.list(&all)).await?.into_iter().find(has_address);
        Ok(found.map(|service| Name::of(&service.metadata)))
    }

    /// With the policies and labels of these namespaces.
    pub async fn policy_set(&self, namespaces: &[&str]) -> Result<PolicySet> {
        let mut set = PolicySet::default();
        let all = ListParams::default();
        for &name in namespaces {
            let api = Api::<Namespace>::all(self.client.clone());
            set.namespaces.insert(name.into(), call(|| api.get(name)).await?.labels().clone());
            let api = Api::<NetworkPolicy>::namespaced(self.client.clone(), name);
            for policy in call(|| api.list(&all)).await? {
                set.policies.insert(Name::of(&policy.metadata), Policy::of(&policy));
            }
        }
        Ok(set)
    }
}
