//! What a Node's labels say of its GPUs.

use super::inventory::Inventory;

/// It needs no driver, so the Node has it from its registration.
pub const MANUFACTURER: (&str, &str) = ("nodegraft.io/accelerator-manufacturer", "NVIDIA");

/// A failed GPU counts: they describe the machine, and kubelet knows what is free. Of several
/// models the memory is the least, which any pod can count on.
/// A GPU that does not report its own has 0.
pub fn labels(inventory: &Inventory) -> Vec<(String, String)> {
    let Some(first) = inventory.gpus.first() else { return Vec::new() };
    let alike = inventory.gpus.iter().all(|gpu| gpu.model == first.model);
    let memory = inventory.gpus.iter().map(|gpu| gpu.memory_mib).min().filter(|least| *least > 0);
    let values = [
        ("model", Some(if alike { first.model.clone() } else { "mixed".into() })),
        ("count", Some(inventory.gpus.len().to_string())),
        ("memory-mib", memory.map(|least| least.to_string())),
        ("driver-version", inventory.driver.clone()),
    ];
    let label = |(key, text): (&str, Option<String>)| {
        Some((format!("nodegraft.io/accelerator-{key}"), value(&text?)))
    };
    values.into_iter().filter_map(label).collect()
}

fn value(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let mut value = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    value.truncate(63);
    value.trim_matches(['-', '.']).to_owned()
}
