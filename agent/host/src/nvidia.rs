//! Finds NVIDIA's hardware and software on the machine, and takes the cards from nouveau.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use model::nvidia::inventory::{self, Inventory, LIBRARIES, LOADED_VERSION};
use model::nvidia::{
    Card, FABRIC_MANAGER_UNIT, Kernel, ModuleFile, NvidiaFacts, Signing, Switches,
};

use crate::process::{self, Command};
use crate::system_files::{foreign_sources, text};
use crate::{digest_cache, processes};

const NVIDIA: u32 = 0x10de;
const MELLANOX: u32 = 0x15b3;
const VGA: u32 = 0x0300;
const THREE_D: u32 = 0x0302;
const OTHER_BRIDGE: u32 = 0x0680;
/// Bridges below this are parts of old chipsets.
const FIRST_NVSWITCH: u32 = 0x1ac0;
const EFI_VARIABLES: &str = "/sys/firmware/efi/efivars";

pub async fn find() -> NvidiaFacts {
    let bus = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    let devices: BTreeSet<PathBuf> = bus.map(|entry| entry.path()).collect();
    let of = |vendor| devices.iter().filter(move |path| number(path, "vendor") == vendor);
    let cards: Vec<Card> = of(NVIDIA).filter_map(|path| card(path)).collect();
    if cards.is_empty() {
        return NvidiaFacts::default();
    }
    let is_switch = |path: &PathBuf| {
        number(path, "class") >> 8 == OTHER_BRIDGE && number(path, "device") >= FIRST_NVSWITCH
    };
    let manages_switches = |path: &PathBuf| text(path.join("vpd")).contains("SW_MNG");
    let (kind, is_present) = if cards.iter().any(Card::may_have_infiniband_switches) {
        (Switches::InfiniBand, of(MELLANOX).any(manages_switches))
    } else {
        (Switches::Pci, of(NVIDIA).any(is_switch))
    };
    let switches = if is_present { Some(kind) } else { None };
    let library = LIBRARIES.iter().find_map(|path| {
        let file = Path::new(path).canonicalize().ok()?;
        Some(file.to_str()?.rsplit_once(".so.")?.1.to_owned())
    });
    let packages = kernel_packages().await;
    NvidiaFacts {
        cards,
        switches,
        loaded: Some(text(LOADED_VERSION)).filter(|version| !version.is_empty()),
        loaded_is_open: text("/proc/driver/nvidia/version").contains("Open Kernel Module"),
        product_name: text("/sys/class/dmi/id/product_name"),
        toolkit: process::find("nvidia-ctk").is_some(),
        fabric_manager: process::find("nv-fabricmanager").is_some(),
        fabric_manager_runs: switches.is_some() && fabric_manager_runs(),
        signing: signing(),
        next_kernel: if library.is_some() { next_kernel().await } else { None },
        library,
        kernel_series: kernel_series(&packages),
        has_dkms_package: packages.iter().any(|name| builds_module(name)),
        apt_sources: foreign_sources(),
        inventory: inventory(),
        ..NvidiaFacts::default()
    }
}

/// As its unit, or started in some other way. The GPU service goes by the same signs.
fn fabric_manager_runs() -> bool {
    crate::watch::invocation_link(FABRIC_MANAGER_UNIT).is_symlink()
        || processes::each("comm").any(|(_, name)| name.trim() == inventory::FABRIC_MANAGER_PROCESS)
}

pub fn inventory() -> Option<Inventory> {
    let inventory: Inventory = serde_json::from_slice(&fs::read(inventory::PATH).ok()?).ok()?;
    if inventory.format == inventory::FORMAT { Some(inventory) } else { None }
}

fn number(device: &Path, name: &str) -> u32 {
    u32::from_str_radix(text(device.join(name)).trim_start_matches("0x"), 16).unwrap_or_default()
}

fn last_part(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.to_owned())
}

fn card(path: &Path) -> Option<Card> {
    let driver = fs::read_link(path.join("driver")).ok().and_then(|link| last_part(&link));
    let is_free = !driver.as_ref().is_some_and(|name| name.contains("vfio") || name == "pci-stub");
    if !is_free || !matches!(number(path, "class") >> 8, VGA | THREE_D) {
        return None;
    }
    Some(Card {
        address: last_part(path)?,
        device: number(path, "device").try_into().ok()?,
        subsystem_device: number(path, "subsystem_device").try_into().ok()?,
        driver,
    })
}

fn signing() -> Signing {
    let variable = |name: &str| fs::read(Path::new(EFI_VARIABLES).join(name)).unwrap_or_default();
    let of_shim = |name: &str| variable(&format!("{name}-605dab50-e046-4300-abb6-3dd810dd8b23"));
    // Four bytes of attributes come before the value.
    let is_on = |bytes: Vec<u8>| bytes.get(4) == Some(&1);
    let secure_boot = is_on(variable("SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"))
        && !is_on(of_shim("MokSBStateRT"));
    if !secure_boot && text("/sys/module/module/parameters/sig_enforce") != "Y" {
        return Signing::Any;
    }
    let mut enrolled = of_shim("MokListRT");
    enrolled.extend(fs::read("/sys/firmware/efi/mok-variables/MokListRT").unwrap_or_default());
    let keys = ["/var/lib/dkms/mok.pub", "/var/lib/shim-signed/mok/MOK.der"].into_iter();
    let is_enrolled =
        |key: Vec<u8>| !key.is_empty() && enrolled.windows(key.len()).any(|part| part == key);
    if keys.flat_map(fs::read).any(is_enrolled) { Signing::OwnKey } else { Signing::VendorKey }
}

/// A command's output, cached until `file` changes.
async fn cached(key: &str, file: &Path, ask: impl Future<Output = String>) -> String {
    let Ok(stamp) = file.metadata() else { return ask.await };
    digest_cache::or_ask(key, &stamp, async { Some(ask.await) }).await.unwrap_or_default()
}

async fn next_kernel() -> Option<Kernel> {
    let releases = crate::boot::installed_kernels().into_iter().map(|kernel| kernel.release);
    let release = releases.max_by_key(|release| model::reboot::release_numbers(release))?;
    let ask = async {
        // Debian's own packages rename the module.
        let names = ["nvidia", "nvidia-current", "nvidia-current-open"];
        let modinfo = Command::new("modinfo", ["-k", &release].into_iter().chain(names));
        modinfo.output().await.map(|output| output.stdout).unwrap_or_default()
    };
    let index = Path::new("/lib/modules").join(&release).join("modules.dep");
    let output = cached("nvidia-module", &index, ask).await;
    let field = |name: &str| output.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let module = field("filename:").map(|_| ModuleFile {
        version: field("version:").map(str::to_owned),
        signed: field("sig_id:").is_some(),
    });
    Some(Kernel { release, module })
}

/// On apt systems, the installed kernels and NVIDIA's packages for DKMS.
async fn kernel_packages() -> Vec<String> {
    let status = Path::new("/var/lib/dpkg/status");
    if !status.exists() {
        return Vec::new();
    }
    let format = "--showformat=${db:Status-Status} ${Package}\n";
    let query = Command::new("dpkg-query", ["--show", format, "linux-image-*", "nvidia*dkms*"]);
    // It fails if one pattern matches nothing, and still lists the other's packages.
    let ask = async { query.output().await.map(|output| output.stdout).unwrap_or_default() };
    let output = cached("kernel-packages", status, ask).await;
    output.lines().filter_map(|line| line.strip_prefix("installed ")).map(str::to_owned).collect()
}

/// Ubuntu's `nvidia-headless-no-dkms` packages come with the precompiled module.
fn builds_module(package: &str) -> bool {
    package.contains("dkms") && !package.contains("no-dkms")
}

fn kernel_series(packages: &[String]) -> Vec<String> {
    let names = packages.iter().filter_map(|name| name.strip_prefix("linux-image-"));
    let is_series = |name: &&str| {
        name.starts_with(char::is_alphabetic)
            && !["unsigned-", "extra-"].iter().any(|word| name.starts_with(word))
    };
    names.filter(is_series).map(str::to_owned).collect()
}

/// For a driver whose packages are gone.
pub async fn unload_driver() {
    for unit in [FABRIC_MANAGER_UNIT, "nvidia-persistenced.service"] {
        let _ = crate::units::stop(unit).await;
    }
    for name in ["nvidia_uvm", "nvidia_drm", "nvidia_modeset", "nvidia"] {
        // modprobe would look for the module's file.
        Command::new("rmmod", [name]).answer().await;
    }
}
