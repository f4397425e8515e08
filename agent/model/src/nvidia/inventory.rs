//! What the GPU service tells the rest of nodegraft. `agent/gpu` compiles this same file, and so
//! stays free of this crate's dependencies.

use serde::{Deserialize, Serialize};

pub const PATH: &str = "/run/nodegraft-gpu/inventory.json";
/// Tells containerd what a container needs for each GPU.
pub const CDI_FILE: &str = "/run/cdi/nodegraft-gpu.json";
pub const FORMAT: u32 = 1;
/// Holds the version of the kernel module that is loaded.
pub const LOADED_VERSION: &str = "/sys/module/nvidia/version";
pub const FABRIC_MANAGER_UNIT: &str = "nvidia-fabricmanager.service";
/// The name of its process, as the kernel shortens it.
pub const FABRIC_MANAGER_PROCESS: &str = "nv-fabricmanage";
/// Set in the service's environment on a machine with NVSwitches.
pub const NVSWITCH_VARIABLE: &str = "NODEGRAFT_NVSWITCH";
/// Where the supported systems have NVML.
pub const LIBRARIES: [&str; 4] = [
    "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1",
    "/usr/lib/aarch64-linux-gnu/libnvidia-ml.so.1",
    "/usr/lib64/libnvidia-ml.so.1",
    "/usr/lib/libnvidia-ml.so.1",
];

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub format: u32,
    pub driver: Option<String>,
    /// Why no GPU can be used.
    #[serde(rename = "trouble")]
    pub error: Option<String>,
    /// The machine has NVSwitches, so CUDA fails on each GPU until Fabric Manager runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_fabric_manager: bool,
    pub plugin: Plugin,
    pub gpus: Vec<Gpu>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Plugin {
    /// The configuration has switched it off, or there is no GPU.
    #[default]
    Idle,
    /// Waiting for kubelet.
    Waiting,
    Serving,
    /// Another plugin serves the same resource, on the socket of this name.
    #[serde(rename = "aside")]
    Yielded(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    /// On the PCI bus, as sysfs writes it.
    pub address: String,
    pub model: String,
    pub memory_mib: u64,
    pub fault: Option<Fault>,
    /// The address at the far end of each NVLink that is up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nvlinks: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    Xid(u64),
    Lost,
    /// MIG is on, so the card cannot be used whole.
    Partitioned,
    /// CDI has no entry for it.
    Undescribed,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Xid(number) => write!(f, "it reported Xid {number}"),
            Self::Lost => f.write_str("it no longer answers on the PCI bus"),
            Self::Partitioned => f.write_str("MIG mode is on"),
            Self::Undescribed => f.write_str("nvidia-ctk has not described it to containerd"),
        }
    }
}

impl Inventory {
    pub fn is_usable(&self, gpu: &Gpu) -> bool {
        self.error.is_none() && !self.lacks_fabric_manager && gpu.fault.is_none()
    }
}
