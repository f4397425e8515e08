//! The Node's labels. kubelet sets them only when it registers, so later changes are ours to make.

use std::collections::BTreeMap;

use super::component::Component;
use super::inputs::{Built, Inputs, Stop};
use super::pod_network;
use crate::resource::{Resource, Spec};

pub const ON_NODE: Component = Component::node("labels", on_node);

fn on_node(inputs: &Inputs) -> Built {
    inputs.cluster()?;
    let labels = inputs.labels()?.into_iter().map(|(key, value)| Spec::Label { key, value });
    Ok(labels.map(Resource::from).collect())
}

impl Inputs {
    pub(super) fn labels(&self) -> Result<BTreeMap<String, String>, Stop> {
        let mut labels = self.config()?.labels.clone();
        if self.overlay()?.is_some_and(|overlay| overlay.tunnel.pod_cidr.is_some()) {
            labels.insert(pod_network::LABEL.into(), "builtin".into());
        }
        if self.config()?.nvidia.is_some() {
            let (key, value) = crate::nvidia::MANUFACTURER;
            labels.entry(key.into()).or_insert_with(|| value.into());
        }
        Ok(labels)
    }
}
