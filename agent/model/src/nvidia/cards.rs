//! From PCI IDs to a driver branch and its kind of kernel module.

use crate::os::{Distro, Os};
use crate::{Problem, Result};

/// The last branch for Maxwell, Pascal and Volta, and the one that NVIDIA supports longest.
const LONG_TERM: u32 = 580;
/// What Debian 13 itself has. NVIDIA's repository for it begins after [`LONG_TERM`].
pub(super) const DEBIANS_OWN: u32 = 550;
const FOR_TRIXIE: u32 = 595;
const LAST_FOR_FOCAL: u32 = 570;
/// By device and subsystem ID: the slices of an L4 that EC2 offers as g6f.
const VGPU_SLICES: [(u16, u16); 3] = [(0x27b8, 0x1733), (0x27b8, 0x1735), (0x27b8, 0x1737)];
const BY_HAND: &str = "Install a driver that serves it by hand, which nodegraft then keeps.";

/// A display or 3D controller of NVIDIA's that is not set aside for virtual machines.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    pub address: String,
    pub device: u16,
    pub subsystem_device: u16,
    /// The kernel driver that has it now.
    pub driver: Option<String>,
}

/// What connects the GPUs of an HGX or DGX board. They do no work without Fabric Manager.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Switches {
    Pci,
    /// From Blackwell on they are managed through InfiniBand, which takes a subnet manager too.
    InfiniBand,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Modules {
    Open,
    Proprietary,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Choice {
    pub branch: u32,
    pub modules: Modules,
}

#[derive(PartialEq)]
enum Generation {
    KeplerOrOlder,
    MaxwellToVolta,
    TuringToHopper,
    Blackwell,
    Later,
}

impl Card {
    /// NVIDIA gives each generation a range of IDs.
    fn generation(&self) -> Generation {
        match self.device {
            ..0x1340 => Generation::KeplerOrOlder,
            0x1340..0x1e00 => Generation::MaxwellToVolta,
            0x1e00..0x2900 => Generation::TuringToHopper,
            0x2900..0x3000 | 0x3180..0x3400 => Generation::Blackwell,
            _ => Generation::Later,
        }
    }

    pub fn may_have_infiniband_switches(&self) -> bool {
        matches!(self.device, 0x2900..0x2940 | 0x3180..0x31a0)
    }

    /// Whether nouveau, or its successor, is bound to the card.
    pub fn is_taken(&self) -> bool {
        let driver = self.driver.as_deref().unwrap_or_default().to_lowercase();
        driver == "nouveau" || driver.starts_with("nova")
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (10de:{:04x})", self.address, self.device)
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.modules == Modules::Open { "open" } else { "proprietary" };
        write!(f, "branch {} with {kind} kernel modules", self.branch)
    }
}

pub(super) fn require_any(cards: &[Card]) -> Result<()> {
    if !cards.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        "this machine has no NVIDIA GPU",
        "the PCI bus has no display or 3D controller of vendor 10de that vfio-pci leaves free",
        "Leave out --install-nvidia-drivers and spec.nvidia. In a virtual machine, pass the GPU through first.",
    ))
}

/// `wanted` is the kind of module, if it is not left to the cards.
pub(super) fn choose(cards: &[Card], os: &Os, wanted: Option<Modules>) -> Result<Choice> {
    let of = |generation| cards.iter().find(|card| card.generation() == generation);
    let refuse = |cause: String, fix: &str| {
        Err(Problem::new("no NVIDIA driver that nodegraft installs serves these GPUs", cause, fix))
    };
    if let Some(card) = of(Generation::KeplerOrOlder) {
        let cause = format!("{card} is Kepler or older, which NVIDIA no longer supports");
        return refuse(cause, &format!("Take it out, or bind it to vfio-pci. {BY_HAND}"));
    }
    if let Some(card) = of(Generation::Later) {
        return refuse(format!("{card} is newer than Blackwell"), BY_HAND);
    }
    let is_slice = |card: &&Card| VGPU_SLICES.contains(&(card.device, card.subsystem_device));
    if let Some(card) = cards.iter().find(is_slice) {
        return refuse(
            format!("{card} is a vGPU, which needs NVIDIA's GRID guest driver"),
            BY_HAND,
        );
    }
    let old = of(Generation::MaxwellToVolta);
    let new = of(Generation::Blackwell);
    if let Some((old, new)) = old.zip(new) {
        return refuse(
            format!("{old} needs the proprietary kernel modules, and {new} the open ones"),
            "Take one kind out, or bind it to vfio-pci.",
        );
    }
    let modules = match (wanted, old, new) {
        (Some(Modules::Open), Some(card), _) | (Some(Modules::Proprietary), _, Some(card)) => {
            let cause = format!("{card} does not work with that kind of kernel module");
            return refuse(cause, "Remove spec.nvidia.kernelModules.");
        }
        (Some(wanted), ..) => wanted,
        (None, Some(_), _) => Modules::Proprietary,
        (None, None, _) => Modules::Open,
    };
    let branch = match (os.distro, os.release, new) {
        (Distro::Ubuntu, 20, Some(card)) => {
            let cause = format!(
                "{card} is Blackwell, which needs a newer driver than nodegraft installs on Ubuntu 20.04"
            );
            return refuse(cause, "Use Ubuntu 22.04 or later.");
        }
        (Distro::Ubuntu, 20, None) => LAST_FOR_FOCAL,
        (Distro::Debian, 13, _) if modules == Modules::Proprietary => DEBIANS_OWN,
        (Distro::Debian, 13, _) => FOR_TRIXIE,
        _ => LONG_TERM,
    };
    Ok(Choice { branch, modules })
}
