//! The pods that a drain has to move, and their eviction.

use std::time::Duration;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, Pod, PodSpec};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use model::Result;
use model::group::DO_NOT_DISRUPT;
use model::workload::{self, LabelRequirement, Workload};
use serde_json::{Value, json};

use crate::node_client::NodeClient;

const DEFAULT_GRACE_SECONDS: i64 = 30;

fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

/// An evicted pod ends first. kubelet deletes it once its volumes are unmounted.
fn is_left(pod: &Pod) -> bool {
    !has_ended(pod) || pod.metadata.deletion_timestamp.is_some()
}

pub(crate) fn unended_workload(pod: Pod) -> Option<Workload> {
    if has_ended(&pod) { None } else { workload(pod) }
}

/// Static pods and a DaemonSet's are none.
fn workload(pod: Pod) -> Option<Workload> {
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
    if controller.is_some_and(|owner| owner.kind == "DaemonSet")
        || pod.annotations().contains_key("kubernetes.io/config.mirror")
    {
        return None;
    }
    let spec = pod.spec.as_ref()?;
    let mut volumes = spec.volumes.iter().flatten();
    let grace_seconds = spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
    let started = pod.status.as_ref().and_then(|status| Some(status.start_time.as_ref()?.0));
    let protection = pod.annotations().get(DO_NOT_DISRUPT);
    Some(Workload {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        uid: pod.uid().unwrap_or_default(),
        controller: controller.map(|owner| owner.uid.clone()),
        terminating: pod.metadata.deletion_timestamp.is_some(),
        has_local_data: volumes
            .any(|volume| volume.empty_dir.is_some() || volume.ephemeral.is_some()),
        grace_period: Duration::from_secs(grace_seconds.unsigned_abs()),
        protected_until: protection.and_then(|value| workload::protected_until(value, started)),
        node_selector: spec.node_selector.clone().unwrap_or_default(),
        node_affinity: required_terms(spec).unwrap_or_default().iter().map(requirements).collect(),
    })
}

fn required_terms(spec: &PodSpec) -> Option<&[NodeSelectorTerm]> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    Some(
        &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms,
    )
}

fn requirements(term: &NodeSelectorTerm) -> Vec<LabelRequirement> {
    let expressions = term.match_expressions.iter().flatten().cloned();
    expressions
        .map(|expression| LabelRequirement {
            key: expression.key,
            operator: expression.operator,
            values: expression.values.unwrap_or_default(),
        })
        .collect()
}

impl NodeClient {
    async fn pods(&self) -> Result<impl Iterator<Item = Pod>> {
        let pods = kube::Api::<Pod>::all(self.client.clone());
        let here = ListParams::default().fields(&format!("spec.nodeName={}", self.node_name));
        Ok(self.call(&[], || pods.list(&here)).await?.into_iter().flatten())
    }

    /// Those that have not ended.
    pub async fn workloads(&self) -> Result<Vec<Workload>> {
        Ok(self.pods().await?.filter_map(unended_workload).collect())
    }

    /// Those of `earlier` that a drain still has to wait for.
    pub async fn left_of(&self, earlier: &[Workload]) -> Result<Vec<Workload>> {
        let left = self.pods().await?.filter(is_left).filter_map(workload);
        Ok(left.filter(|pod| earlier.iter().any(|first| first.uid == pod.uid)).collect())
    }

    /// Asks no disruption budget. With no time at all, Kubernetes would not wait for the containers.
    pub async fn delete(&self, pod: &Workload, grace: Duration) -> Result<()> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let options = DeleteParams::default()
            .grace_period(grace.as_secs().max(1).try_into().unwrap_or(u32::MAX))
            .preconditions(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
        self.call(&[404, 409], || pods.delete(&pod.name, &options)).await.map(drop)
    }

    /// Gives the cluster's reason if a disruption budget does not allow it now.
    pub async fn evict(&self, pod: &Workload, dry_run: bool) -> Result<Option<String>> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        // A StatefulSet's next pod has the same name, and may be on another node.
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let options = PostParams { dry_run, ..PostParams::default() };
        let attempt = || async {
            match pods
                .create_subresource::<_, Value>("eviction", &pod.name, &options, &eviction)
                .await
            {
                Err(kube::Error::Api(status)) if status.code == 429 => {
                    // The cause names the budget, and the message does not.
                    let cause = status.details.iter().flat_map(|details| &details.causes).next();
                    Ok(Some(cause.map_or(&status.message, |cause| &cause.message).clone()))
                }
                answer => answer.map(|_| None),
            }
        };
        Ok(self.call(&[404, 409], attempt).await?.unwrap_or(None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(owner_kind: Option<&str>, spec: Value) -> Option<Workload> {
        let owner = |kind| json!({"apiVersion": "v1", "kind": kind, "name": "o", "uid": "u", "controller": true});
        let owners = Vec::from_iter(owner_kind.map(owner));
        let pod = json!({"metadata": {"name": "p", "ownerReferences": owners}, "spec": spec});
        workload(serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn a_volume_that_goes_with_its_pod_is_local_data() {
        for (volume, expected) in [
            (json!({"name": "v", "emptyDir": {}}), true),
            (json!({"name": "v", "emptyDir": {"medium": "Memory"}}), true),
            (json!({"name": "v", "ephemeral": {}}), true),
            (json!({"name": "v", "hostPath": {"path": "/srv"}}), false),
            (json!({"name": "v", "persistentVolumeClaim": {"claimName": "c"}}), false),
        ] {
            let spec = json!({"containers": [], "volumes": [volume]});
            assert_eq!(read(Some("ReplicaSet"), spec.clone()).unwrap().has_local_data, expected);
            assert_eq!(read(Some("DaemonSet"), spec), None);
        }
    }

    #[test]
    fn an_evicted_pod_is_left_until_it_is_deleted_and_one_that_has_only_ended_is_not() {
        let left = |metadata: Value| {
            let pod = json!({"metadata": metadata, "status": {"phase": "Succeeded"}});
            is_left(&serde_json::from_value(pod).unwrap())
        };
        assert!(left(json!({"deletionTimestamp": "2027-01-01T00:00:00Z"})));
        assert!(!left(json!({})));
    }

    #[test]
    fn only_required_affinity_binds_a_pod() {
        let term = json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]});
        let fits_no_labels = |node_affinity: Value| {
            let spec = json!({"containers": [], "affinity": {"nodeAffinity": node_affinity}});
            read(None, spec).unwrap().fits(&Default::default())
        };
        assert!(!fits_no_labels(json!({
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
        })));
        assert!(fits_no_labels(json!({
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]
        })));
    }
}
