//! The NVIDIA hardware and software that a machine has.

use super::cards::{Card, Switches};
use super::inventory::Inventory;

/// The other fields are filled in only if there are `cards`.
#[derive(Debug, Clone, Default)]
pub struct NvidiaFacts {
    pub cards: Vec<Card>,
    pub switches: Option<Switches>,
    /// The version of the kernel module that is loaded.
    pub loaded: Option<String>,
    pub loaded_is_open: bool,
    /// The version of the driver's libraries.
    pub library: Option<String>,
    /// The ledger lists the driver as ours.
    pub ours: bool,
    pub toolkit: bool,
    pub toolkit_is_ours: bool,
    pub fabric_manager: bool,
    pub fabric_manager_runs: bool,
    pub signing: Signing,
    /// The newest installed kernel, which a boot loader picks unless it is told otherwise.
    pub next_kernel: Option<Kernel>,
    /// The kernel's metapackages on apt systems, each without `linux-image-`.
    pub kernel_series: Vec<String>,
    /// On apt systems, a package has the module built for each new kernel.
    pub has_dkms_package: bool,
    /// As DMI has it. On EC2, that is the instance type.
    pub product_name: String,
    /// The lines in force in apt's sources, apart from ours.
    pub apt_sources: Vec<String>,
    pub inventory: Option<Inventory>,
}

/// Which modules the kernel loads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Signing {
    #[default]
    Any,
    /// Only signed ones, and it trusts the key that DKMS signs with.
    OwnKey,
    /// Only those that the distribution has signed.
    VendorKey,
}

#[derive(Debug, Clone)]
pub struct Kernel {
    pub release: String,
    pub module: Option<ModuleFile>,
}

/// NVIDIA's kernel module on the disk.
#[derive(Debug, Clone)]
pub struct ModuleFile {
    pub version: Option<String>,
    pub signed: bool,
}

impl NvidiaFacts {
    /// A driver that somebody else installed stays as it is.
    pub fn foreign_driver(&self) -> Option<&str> {
        if self.ours { None } else { self.library.as_deref() }
    }

    /// On these instance types, AWS's own images use the proprietary module, with the GSP firmware off.
    pub fn avoids_gsp(&self) -> bool {
        let family = self.product_name.split_once('.').map(|(family, _)| family);
        matches!(family, Some("g4dn" | "g5" | "g5g")) && !self.loaded_is_open
    }

    /// Ubuntu precompiles a module for a new kernel only with its newest driver, and ours is held.
    pub fn needs_kernel_hold(&self) -> bool {
        self.ours
            && self.library.is_some()
            && !self.has_dkms_package
            && !self.kernel_series.is_empty()
    }

    pub fn driver_works(&self) -> bool {
        self.library.is_some() && self.library == self.loaded
    }
}
