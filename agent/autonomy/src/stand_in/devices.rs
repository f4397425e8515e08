//! Which device plugins have registered with kubelet since it started.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::SystemTime;

use serde_json::Value;

use crate::saved::items;

/// kubelet writes it whenever a plugin lists its devices. The path does not follow `--root-dir`.
pub const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

pub fn resources_of(pod: &Value) -> impl Iterator<Item = &String> {
    let containers = items(&pod["spec"]["initContainers"]).chain(items(&pod["spec"]["containers"]));
    let limits = containers.filter_map(|container| container["resources"]["limits"].as_object());
    limits.flat_map(|limits| limits.keys())
}

#[derive(Default)]
pub struct DevicePlugins(RefCell<Known>);

#[derive(Default)]
struct Known {
    /// The run of kubelet that the rest is about.
    invocation: String,
    awaited: BTreeSet<String>,
    /// One that goes again stays here: kubelet would kill a pod that left its list.
    registered: BTreeSet<String>,
}

impl DevicePlugins {
    pub fn is_awaited(&self, resource: &str) -> bool {
        self.0.borrow().awaited.contains(resource)
    }

    pub fn awaited(&self) -> BTreeSet<String> {
        self.0.borrow().awaited.clone()
    }

    pub fn update(&self, checkpoint: &Path, invocation: &str, started: SystemTime) {
        let mut known = self.0.borrow_mut();
        if known.invocation != invocation {
            *known = Known { invocation: invocation.into(), ..Known::default() };
        }
        let written = checkpoint.metadata().and_then(|file| file.modified());
        let is_of_this_run = written.is_ok_and(|at| (started..=SystemTime::now()).contains(&at));
        let bytes = std::fs::read(checkpoint).unwrap_or_default();
        let content: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        for (resource, devices) in
            content["Data"]["RegisteredDevices"].as_object().into_iter().flatten()
        {
            if is_of_this_run && items(devices).next().is_some() {
                known.awaited.remove(resource);
                known.registered.insert(resource.clone());
            } else if !known.registered.contains(resource) {
                known.awaited.insert(resource.clone());
            }
        }
    }
}
