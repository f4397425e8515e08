//! The cluster's Services, and this node's kube-proxy.

use std::net::{IpAddr, SocketAddr};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, EndpointSubset, Endpoints, Pod, Service,
};
use kube::ResourceExt;
use kube::api::ListParams;
use model::Result;
use model::self_test::KubeProxy;

use crate::node_client::NodeClient;

/// kube-proxy has written its rules by then.
const FIRST_SYNC: SignedDuration = SignedDuration::from_secs(10);
const FIRST_START: SignedDuration = SignedDuration::from_mins(10);

pub enum ServiceLookup {
    Found {
        namespace: String,
        name: String,
    },
    Missing,
    /// Before 1.31, Services cannot be selected by address.
    Unsupported,
}

impl NodeClient {
    pub async fn service_address(&self, namespace: &str, name: &str) -> Result<Option<IpAddr>> {
        let all = kube::Api::<Service>::namespaced(self.client.clone(), namespace);
        let found = self.call(&[403, 404], || all.get(name)).await?.unwrap_or_default();
        Ok(found.spec.and_then(|spec| spec.cluster_ip?.parse().ok()))
    }

    pub async fn service_at(&self, address: IpAddr) -> Result<ServiceLookup> {
        let all = kube::Api::<Service>::all(self.client.clone());
        let at = ListParams::default().match_any().fields(&format!("spec.clusterIP={address}"));
        let Ok(found) = self.call(&[400, 403], || all.list(&at)).await? else {
            return Ok(ServiceLookup::Unsupported);
        };
        Ok(found.items.first().map_or(ServiceLookup::Missing, |service| ServiceLookup::Found {
            namespace: service.namespace().unwrap_or_default(),
            name: service.name_any(),
        }))
    }

    /// Each `address:port` behind a Service. CoreDNS lists the port of its metrics too.
    pub async fn endpoints(&self, namespace: &str, name: &str) -> Result<Vec<SocketAddr>> {
        let all = kube::Api::<Endpoints>::namespaced(self.client.clone(), namespace);
        let subsets = self.call(&[], || all.get(name)).await?.unwrap_or_default().subsets;
        let addresses = |subset: EndpointSubset| {
            let mut ports = subset.ports.iter().flatten();
            let served = ports.find(|port| port.name.as_deref() != Some("metrics"));
            let port = served.map_or(443, |port| port.port as u16);
            let listed = subset.addresses.into_iter().flatten();
            listed.filter_map(move |address| Some(SocketAddr::new(address.ip.parse().ok()?, port)))
        };
        Ok(subsets.into_iter().flatten().flat_map(addresses).collect())
    }

    pub async fn kube_proxy(&self) -> Result<KubeProxy> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), "kube-system");
        let here = format!("spec.nodeName={}", self.node_name);
        let here = ListParams::default().match_any().fields(&here);
        let list = self.call(&[], || pods.list(&here)).await?;
        let mut pods = list.into_iter().flatten();
        let own = pods.find(|pod| pod.name_any().starts_with("kube-proxy"));
        Ok(own.map_or(KubeProxy::Absent, |pod| state_of(&pod, Timestamp::now())))
    }
}

fn state_of(pod: &Pod, now: Timestamp) -> KubeProxy {
    let status = pod.status.clone().unwrap_or_default();
    let container = status.container_statuses.into_iter().flatten().next().unwrap_or_default();
    let state = container.state.unwrap_or_default();
    let since = state.running.and_then(|running| running.started_at);
    if since.is_some_and(|since| now.duration_since(since.0).abs() >= FIRST_SYNC) {
        return KubeProxy::Running;
    }
    let last_run = state.terminated.or(container.last_state.and_then(|last| last.terminated));
    if container.restart_count >= 2 && last_run.as_ref().is_some_and(was_crash) {
        return KubeProxy::Failing(pod.name_any());
    }
    let mut conditions = status.conditions.iter().flatten();
    let sandbox = conditions.find(|condition| condition.type_ == "PodReadyToStartContainers");
    let is_overdue = sandbox.is_some_and(|sandbox| {
        let since = sandbox.last_transition_time.as_ref();
        sandbox.status == "False" && since.is_some_and(|since| now > since.0 + FIRST_START)
    });
    let waiting = state.waiting.unwrap_or_default();
    match waiting.reason.as_deref() {
        Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
            KubeProxy::CannotPull(waiting.message.unwrap_or_default())
        }
        Some("CrashLoopBackOff" | "CreateContainerError" | "RunContainerError") => {
            KubeProxy::Failing(pod.name_any())
        }
        _ if is_overdue => KubeProxy::Overdue(pod.name_any()),
        _ => KubeProxy::Starting,
    }
}

/// A run that a shutdown or a power cut has ended was long, or has the reason `Unknown`.
fn was_crash(run: &ContainerStateTerminated) -> bool {
    let times = run.started_at.as_ref().zip(run.finished_at.as_ref());
    run.exit_code != 0
        && run.reason.as_deref() != Some("Unknown")
        && times.is_some_and(|(start, end)| end.0.duration_since(start.0) < FIRST_SYNC)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn kube_proxy_is_starting_until_it_has_run_a_while_or_has_failed() {
        let judged = |state: Value| {
            let status = json!({"name": "", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": state});
            let pod = json!({"metadata": {"name": "p"}, "status": {"containerStatuses": [status]}});
            state_of(&serde_json::from_value(pod).unwrap(), Timestamp::UNIX_EPOCH + FIRST_SYNC)
        };
        let running = |since: &str| judged(json!({"running": {"startedAt": since}}));
        let waiting = |reason: &str| judged(json!({"waiting": {"reason": reason, "message": "m"}}));
        assert_eq!(running("1970-01-01T00:00:00Z"), KubeProxy::Running);
        assert_eq!(running("1970-01-01T00:00:01Z"), KubeProxy::Starting);
        assert_eq!(waiting("ContainerCreating"), KubeProxy::Starting);
        assert_eq!(waiting("ImagePullBackOff"), KubeProxy::CannotPull("m".into()));
        assert_eq!(waiting("CrashLoopBackOff"), KubeProxy::Failing("p".into()));
    }

    #[test]
    fn a_crash_loop_fails_in_each_of_its_phases_and_a_reboot_or_a_rejoin_does_not() {
        let judged = |state: Value, last_state: Value| {
            let status = json!({
                "name": "", "image": "", "imageID": "", "ready": false, "restartCount": 3,
                "state": state, "lastState": last_state,
            });
            let metadata = json!({"name": "p", "creationTimestamp": "1970-01-01T00:00:00Z"});
            let pod = json!({"metadata": metadata, "status": {"containerStatuses": [status]}});
            state_of(&serde_json::from_value(pod).unwrap(), "1970-01-02T00:00:00Z".parse().unwrap())
        };
        let ended = |reason: &str, at: &str| {
            json!({"terminated": {
                "exitCode": 2, "reason": reason, "startedAt": "1970-01-01T00:00:00Z", "finishedAt": at,
            }})
        };
        let just_started = json!({"running": {"startedAt": "1970-01-02T00:00:00Z"}});
        let crash = ended("Error", "1970-01-01T00:00:01Z");
        let failing = KubeProxy::Failing("p".into());
        assert_eq!(judged(crash.clone(), json!({})), failing);
        assert_eq!(judged(just_started.clone(), crash), failing);
        for last in
            [ended("Error", "1970-01-01T09:00:00Z"), ended("Unknown", "1970-01-01T00:00:01Z")]
        {
            assert_eq!(judged(just_started.clone(), last), KubeProxy::Starting);
        }
        let creating = json!({"waiting": {"reason": "ContainerCreating"}});
        assert_eq!(judged(creating, json!({})), KubeProxy::Starting);
    }
}
