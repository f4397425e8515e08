//! What is wrong with a node's GPUs, or will be at its next boot.

use super::inventory::{Fault, Gpu, Inventory, Plugin};
use super::{Kernel, NvidiaFacts, Signing};
use crate::Problem;

const REBOOT: &str =
    "Run `nodegraft reboot`, which drains the node first. nodegraft finishes the job afterwards.";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GpuFindings {
    /// Why only a reboot brings the GPUs into use.
    pub reboot: Option<Problem>,
    /// Why else no GPU can be used.
    pub outage: Option<Problem>,
    /// One for each GPU that is out of service.
    pub faults: Vec<Problem>,
    pub next_boot: Option<Problem>,
    pub warnings: Vec<Problem>,
}

impl GpuFindings {
    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.reboot.iter().chain(&self.outage).chain(&self.faults).chain(&self.next_boot).cloned()
    }
}

pub fn findings(found: &NvidiaFacts) -> GpuFindings {
    let mut findings = GpuFindings { reboot: reboot(found), ..GpuFindings::default() };
    findings.next_boot = found.next_kernel.as_ref().and_then(|kernel| next_boot(kernel, found));
    if found.needs_kernel_hold() {
        findings.warnings.push(Problem::new(
            "the kernel gets no updates, because a newer one would have no NVIDIA module",
            "the driver is held, and its module is precompiled",
            "Install the driver's nvidia-dkms package, which lifts the hold. Under Secure Boot, enrol DKMS's key first.",
        ));
    }
    if findings.reboot.is_some() {
        return findings;
    }
    let Some(inventory) = &found.inventory else { return findings };
    findings.outage = outage(found, inventory);
    if findings.outage.is_none() {
        findings.faults = faults(found, inventory);
    }
    if let Plugin::Yielded(socket) = &inventory.plugin {
        findings.warnings.push(Problem::new(
            "another device plugin serves nvidia.com/gpu",
            format!("it listens on {socket}, so nodegraft's stands aside"),
            "Remove that plugin from this node, or set spec.nvidia.devicePlugin to false.",
        ));
    }
    findings
}

/// Another driver that has a GPU takes it again at the next boot, unless we have blacklisted it.
pub fn reboot_helps(found: &NvidiaFacts) -> bool {
    reboot(found).is_some() && (found.ours || !found.cards.iter().any(|card| card.is_taken()))
}

fn reboot(found: &NvidiaFacts) -> Option<Problem> {
    let library = found.library.as_ref()?;
    let taken = found.cards.iter().find(|card| card.is_taken());
    let (cause, fix) = match (&found.loaded, taken) {
        (Some(loaded), _) if loaded != library => (
            format!("the loaded kernel module is {loaded}, and the libraries are {library}"),
            REBOOT,
        ),
        (_, Some(card)) => {
            let fix = if found.ours { REBOOT } else { "Blacklist it, then reboot." };
            (format!("{} has the GPU {card}", card.driver.as_deref().unwrap_or_default()), fix)
        }
        _ => return None,
    };
    Some(Problem::new("a reboot is needed before pods can use the GPUs", cause, fix))
}

fn next_boot(Kernel { release, module }: &Kernel, found: &NvidiaFacts) -> Option<Problem> {
    let library = found.library.as_ref()?;
    let cause = match module {
        None => "has no NVIDIA module".into(),
        Some(module) => match &module.version {
            Some(version) if version != library => {
                format!("has NVIDIA's module {version}, and the libraries are {library}")
            }
            Some(_) if !module.signed && found.signing != Signing::Any => {
                "has an unsigned NVIDIA module, which Secure Boot rejects".into()
            }
            _ => return None,
        },
    };
    Some(Problem::new(
        "the GPUs will not work after the next boot",
        format!("the newest kernel, {release}, {cause}"),
        format!(
            "Before a reboot, install that kernel's precompiled module, or its headers and then run \
             `dkms autoinstall -k {release}`. Or remove that kernel."
        ),
    ))
}

fn outage(found: &NvidiaFacts, inventory: &Inventory) -> Option<Problem> {
    let lacks_fabric_manager = found.switches.is_some() && !found.fabric_manager_runs;
    let (cause, fix) = match &inventory.error {
        Some(error) => (
            error.as_str(),
            "`journalctl -u nodegraft-gpu`, `nvidia-smi` and `dmesg | grep NVRM` tell more.",
        ),
        None if lacks_fabric_manager && !found.fabric_manager => (
            "this machine has NVSwitches, and Fabric Manager is not installed",
            "Install nvidia-fabricmanager at the driver's exact version.",
        ),
        None if lacks_fabric_manager => (
            "this machine has NVSwitches, and Fabric Manager is not running",
            "`journalctl -u nvidia-fabricmanager` says why. It must have the driver's exact version.",
        ),
        None => return None,
    };
    Some(Problem::new("pods cannot use the GPUs", cause, fix))
}

fn faults(found: &NvidiaFacts, inventory: &Inventory) -> Vec<Problem> {
    const RESET: &str =
        "Drain the node and reboot it. If the fault returns, have the card looked at.";
    let fault = |gpu: &Gpu| {
        let fix = match gpu.fault? {
            Fault::Xid(_) | Fault::Lost => RESET,
            Fault::Partitioned => {
                "Switch it off with `nvidia-smi -mig 0`, or use NVIDIA's device plugin."
            }
            Fault::Undescribed => "`journalctl -u nodegraft-gpu` says why.",
        };
        let what = format!("the GPU {} at {} is out of service", gpu.uuid, gpu.address);
        Some(Problem::new(what, gpu.fault?.to_string(), fix))
    };
    // MIG is no fault where another plugin serves the parts.
    let ours = matches!(inventory.plugin, Plugin::Waiting | Plugin::Serving);
    let gpus = inventory.gpus.iter().filter(|gpu| ours || gpu.fault != Some(Fault::Partitioned));
    let is_listed = |address: &str| inventory.gpus.iter().any(|gpu| gpu.address == address);
    let unseen = found.cards.iter().filter(|card| !is_listed(&card.address)).map(|card| {
        let cause = "it is on the PCI bus, and the driver does not list it";
        let fix = "`dmesg | grep NVRM` says why. Bind a card that is not for pods to vfio-pci.";
        Problem::new(format!("the GPU {card} is out of service"), cause, fix)
    });
    gpus.filter_map(fault).chain(unseen).collect()
}
