//! On a machine with NVSwitches, NVML lists the GPUs without Fabric Manager, but CUDA fails on them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::inventory::{FABRIC_MANAGER_PROCESS, FABRIC_MANAGER_UNIT, NVSWITCH_VARIABLE};
use crate::state::SharedInventory;

pub struct FabricManager {
    is_needed: bool,
    /// Its directory in `/proc`, where it runs without its unit.
    process: Option<PathBuf>,
}

impl FabricManager {
    pub fn from_environment() -> Self {
        Self { is_needed: std::env::var_os(NVSWITCH_VARIABLE).is_some(), process: None }
    }

    /// Marks the GPUs unhealthy while it is missing.
    pub fn check(&mut self, state: &SharedInventory) {
        let is_missing = self.is_needed && !self.is_running();
        state.update(|inventory| {
            if is_missing && !inventory.lacks_fabric_manager {
                log::warn!("Fabric Manager is not running, so no GPU is offered");
            } else if !is_missing && inventory.lacks_fabric_manager {
                log::info!("Fabric Manager is running");
            }
            inventory.lacks_fabric_manager = is_missing;
        });
    }

    fn is_running(&mut self) -> bool {
        // systemd keeps this link for as long as the unit runs.
        if Path::new(&format!("/run/systemd/units/invocation:{FABRIC_MANAGER_UNIT}")).is_symlink() {
            return true;
        }
        let processes = || fs::read_dir("/proc").into_iter().flatten().flatten();
        let search = || processes().map(|entry| entry.path()).find(|path| is_fabric_manager(path));
        self.process = self.process.take().filter(|path| is_fabric_manager(path)).or_else(search);
        self.process.is_some()
    }
}

fn is_fabric_manager(process: &Path) -> bool {
    fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim() == FABRIC_MANAGER_PROCESS)
}
