//! Decisions about NVIDIA GPUs: which driver, from which packages, and what is wrong.

mod cards;
mod facts;
mod findings;
pub mod inventory;
mod labels;
mod packages;
mod repositories;

pub use self::cards::{Card, Choice, Modules, Switches};
pub use self::facts::{Kernel, ModuleFile, NvidiaFacts, Signing};
pub use self::findings::{GpuFindings, findings, reboot_helps};
pub use self::inventory::FABRIC_MANAGER_UNIT;
pub use self::labels::{MANUFACTURER, labels};
pub use self::packages::{
    Alternative, DRIVER, Nvidia, PackageSet, Setup, TOOLKIT, follows_kernel, is_nvidias, setup,
};
pub use self::repositories::RepositoryFile;

pub const RESOURCE: &str = "nvidia.com/gpu";
pub const LICENCE: &str = "https://www.nvidia.com/en-us/drivers/nvidia-license/";
