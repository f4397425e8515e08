//! Looks at what the preflight checks of a first join judge. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use artifacts::files;
use model::config::Config;
use model::facts::{Cgroup, Facts};
use model::firewall::allow::PortRange;
use model::preflight::{self, FileSystem, KernelFeatures, ModuleFiles, PortHolder, Survey};
use model::{Result, Version};

use crate::netlink::sockets;
use crate::system_files::text;
use crate::{interfaces, kernel, mounts, process, processes};

const CGROUPS: &str = "/sys/fs/cgroup";
/// A file hides those of the same name in the later directories.
const MODPROBE_DIRECTORIES: [&str; 5] = [
    "/etc/modprobe.d",
    "/run/modprobe.d",
    "/usr/local/lib/modprobe.d",
    "/usr/lib/modprobe.d",
    "/lib/modprobe.d",
];

/// `is_installed` says that the node's binaries are in place already.
pub fn take(facts: &Facts, config: &Config, is_installed: bool) -> Result<Survey> {
    let table = mounts::table()?;
    let located = preflight::directories(facts, config, is_installed).into_iter();
    let file_systems = located.filter_map(|directory| {
        let found = file_system(Path::new(&directory.path), &table)?;
        Some((directory, found))
    });
    let mut missing_files = preflight::files(facts, config);
    missing_files.retain(|file| !Path::new(&file.path).exists());
    let mut missing_commands = preflight::COMMANDS.to_vec();
    missing_commands.retain(|command| process::find(command).is_none());
    Ok(Survey {
        kernel: kernel_features(facts.cgroup),
        modules: module_files(&facts.kernel, config),
        file_systems: file_systems.collect(),
        port_holders: port_holders(config),
        name_servers: interfaces::all_name_servers_in(&preflight::resolv_conf(
            facts,
            &config.kubelet,
        )),
        missing_commands,
        missing_files,
    })
}

fn kernel_features(cgroup: Cgroup) -> KernelFeatures {
    let root = Path::new(CGROUPS);
    let controllers: BTreeSet<String> = match cgroup {
        Cgroup::V2 => {
            text(root.join("cgroup.controllers")).split_whitespace().map(Into::into).collect()
        }
        Cgroup::V1 => {
            let is_mounted = |name: &&str| root.join(name).join("cgroup.procs").exists();
            preflight::V1_CONTROLLERS.into_iter().filter(is_mounted).map(Into::into).collect()
        }
    };
    let is_missing = |kind: &&str| !Path::new("/proc/self/ns").join(kind).is_symlink();
    let is_forbidden = |kind: &&str| {
        kernel::sysctl(&format!("user.max_{kind}_namespaces")).as_deref() == Some("0")
    };
    KernelFeatures {
        controllers,
        missing_namespaces: preflight::NAMESPACES.into_iter().filter(is_missing).collect(),
        forbidden_namespaces: preflight::NAMESPACES.into_iter().filter(is_forbidden).collect(),
        lacks_seccomp: !text("/proc/self/status").contains("\nSeccomp:"),
    }
}

fn module_files(release: &str, config: &Config) -> ModuleFiles {
    let mut in_force = BTreeMap::new();
    for path in MODPROBE_DIRECTORIES.iter().flat_map(|folder| files::list(Path::new(folder))) {
        if let Some(name) = path.file_name()
            && path.extension() == Some("conf".as_ref())
        {
            in_force.entry(name.to_owned()).or_insert(path);
        }
    }
    let with_text = in_force.values().map(|path| (path.display().to_string(), text(path)));
    let mut not_loaded = preflight::needed_modules(config);
    not_loaded.retain(|name| !kernel::has_module(name));
    let folder = Path::new("/lib/modules").join(release);
    let built_in = text(folder.join("modules.builtin"));
    let on_disk = fs::read_to_string(folder.join("modules.dep")).ok();
    ModuleFiles {
        not_loaded,
        on_disk: if built_in.is_empty() { None } else { on_disk },
        built_in,
        modprobe_files: with_text.collect(),
        loading_is_disabled: kernel::sysctl("kernel.modules_disabled").as_deref() == Some("1"),
    }
}

fn file_system(path: &Path, table: &[model::mounts::Mount]) -> Option<FileSystem> {
    let nearest = path.ancestors().find_map(|directory| directory.canonicalize().ok())?;
    let mount = model::mounts::holding(table, &nearest)?;
    let has = |option: &str| mount.options.iter().any(|each| each == option);
    Some(FileSystem {
        mount_point: mount.point.display().to_string(),
        kind: mount.kind.clone(),
        is_read_only: has("ro"),
        is_noexec: has("noexec"),
        version: Version::find(&text(Path::new("/sys/module").join(&mount.kind).join("version"))),
    })
}

fn port_holders(config: &Config) -> Vec<PortHolder> {
    let listeners = sockets::listeners().unwrap_or_else(|problem| {
        // If a port is taken, kubelet exits and says so.
        tracing::debug!("{}", problem.one_line());
        Vec::new()
    });
    let mut holders = Vec::new();
    for (wanted, _) in preflight::kubelet_ports(&config.kubelet) {
        let port = wanted.port();
        for listener in listeners.iter().filter(|listener| listener.port == PortRange::tcp(port)) {
            let owner = processes::owner_of_socket(listener.inode);
            holders.push(PortHolder {
                address: SocketAddr::new(listener.address, port),
                unit: owner.as_ref().and_then(|(_, id)| processes::service_of(*id)),
                process: owner,
            });
        }
    }
    holders
}
