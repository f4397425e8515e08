//! What NVML tells of one GPU.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;

use crate::inventory::{Fault, Gpu};

/// `NVML_NVLINK_MAX_LINKS`.
const MOST_NVLINKS: u32 = 18;

pub fn describe(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let is_partitioned = device.mig_mode().is_ok_and(|mode| mode.current != 0);
    // Some GPUs share the machine's memory, and an old driver lacks this call. It serves only a label.
    let memory = device.memory_info().map_or(0, |memory| memory.total);
    let links = (0..MOST_NVLINKS).map(|number| device.link_wrapper_for(number));
    let peers = links.filter(|link| link.is_active().unwrap_or(false));
    Ok(Gpu {
        uuid: device.uuid()?,
        address: address(&device.pci_info()?),
        model: device.name()?,
        memory_mib: memory >> 20,
        fault: if is_partitioned { Some(Fault::Partitioned) } else { None },
        nvlinks: peers.flat_map(|link| link.remote_pci_info()).map(|pci| address(&pci)).collect(),
    })
}

fn address(pci: &PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
}
