//! The one copy of the inventory. Each change reaches kubelet's stream and the file.

use std::fs;
use std::sync::Arc;

use tokio::sync::watch;

use crate::inventory::{FORMAT, Inventory, PATH, Plugin};

#[derive(Clone)]
pub struct SharedInventory {
    inventory: Arc<watch::Sender<Inventory>>,
    plugin_enabled: bool,
}

impl SharedInventory {
    /// Starts from the last run's file, which systemd keeps across a restart but not a stop. So
    /// a failed GPU stays out of service.
    pub fn load(plugin_enabled: bool) -> Self {
        let saved = fs::read(PATH).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let saved: Inventory =
            saved.filter(|saved: &Inventory| saved.format == FORMAT).unwrap_or_default();
        let inventory = Inventory { format: FORMAT, ..saved };
        let state = Self { inventory: watch::Sender::new(inventory).into(), plugin_enabled };
        state.update(|inventory| inventory.plugin = Plugin::Idle);
        state
    }

    pub fn snapshot(&self) -> Inventory {
        self.inventory.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Inventory> {
        self.inventory.subscribe()
    }

    pub fn update(&self, change: impl FnOnce(&mut Inventory)) {
        self.inventory.send_if_modified(|inventory| {
            let before = inventory.clone();
            change(inventory);
            if self.plugin_enabled && inventory.plugin == Plugin::Idle && !inventory.gpus.is_empty()
            {
                inventory.plugin = Plugin::Waiting;
            }
            let changed = *inventory != before;
            if changed && let Err(error) = save(inventory) {
                log::warn!("cannot write {PATH}: {error}");
            }
            changed
        });
    }
}

fn save(inventory: &Inventory) -> std::io::Result<()> {
    let staged = format!("{PATH}.new");
    fs::write(&staged, serde_json::to_vec_pretty(inventory)?)?;
    fs::rename(staged, PATH)
}
