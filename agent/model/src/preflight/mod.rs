//! What would keep a machine from running pods, as far as that can be known before it joins.

mod file_systems;
mod kernel;
mod modules;
mod network;

use std::net::IpAddr;

pub use self::file_systems::{Directory, FileSystem, Purpose, containerd_root, directories};
pub use self::kernel::{KernelFeatures, NAMESPACES, V1_CONTROLLERS};
pub use self::modules::ModuleFiles;
pub use self::modules::needed as needed_modules;
pub use self::network::{PortHolder, kubelet_ports, outside_service_cidr, service_cidr_overlap};
use crate::config::Config;
use crate::facts::Facts;
pub use crate::kubelet::resolv_conf;
use crate::{Problem, Result, self_test};

/// kubelet reserves 255 MiB and evicts below 100 MiB, and exits if that is more than there is.
const LEAST_MEMORY_MIB: u64 = 400;

/// kubelet runs these.
pub const COMMANDS: [&str; 2] = ["mount", "umount"];

/// What only a first join needs to know about the machine.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub kernel: KernelFeatures,
    pub modules: ModuleFiles,
    pub file_systems: Vec<(Directory, FileSystem)>,
    /// Who listens on [`kubelet_ports`].
    pub port_holders: Vec<PortHolder>,
    /// In the file that kubelet gives to pods.
    pub name_servers: Vec<IpAddr>,
    pub missing_commands: Vec<&'static str>,
    /// Those of [`files`] that do not exist.
    pub missing_files: Vec<RequiredFile>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequiredFile {
    pub path: String,
    user: &'static str,
    fix: &'static str,
}

/// The devices and files that the node opens, and that nodegraft does not make.
pub fn files(facts: &Facts, config: &Config) -> Vec<RequiredFile> {
    const PASS_IN: &str = "If this machine is a container, have its host pass that device in.";
    let mut files = vec![RequiredFile { path: "/dev/kmsg".into(), user: "kubelet", fix: PASS_IN }];
    if !config.hubs.is_empty() {
        files.push(RequiredFile { path: "/dev/net/tun".into(), user: "the overlay", fix: PASS_IN });
    }
    let resolv_conf = resolv_conf(facts, &config.kubelet);
    if !resolv_conf.is_empty() {
        let fix = "Create that file. It may be empty where the machine has no DNS server.";
        files.push(RequiredFile { path: resolv_conf, user: "every pod", fix });
    }
    files
}

/// All of them, so that one round of corrections is enough.
pub fn refusals(survey: &Survey, facts: &Facts, config: &Config) -> Vec<Problem> {
    let mut refusals = kernel::refusals(&survey.kernel, facts);
    refusals.extend(modules::refusals(&survey.modules, facts));
    refusals.extend(file_systems::refusals(&survey.file_systems));
    refusals.extend(network::port_refusals(&survey.port_holders, &config.kubelet));
    let resolv_conf = resolv_conf(facts, &config.kubelet);
    refusals.extend(self_test::check_name_servers(&resolv_conf, &survey.name_servers).err());
    refusals.extend(enough_memory(facts, config).err());
    refusals.extend(survey.missing_commands.iter().map(|command| {
        Problem::new(
            "kubelet cannot set up the volumes of pods",
            format!("this machine has no `{command}` command"),
            "Install the package mount, or util-linux.",
        )
    }));
    refusals.extend(survey.missing_files.iter().map(|RequiredFile { path, user, fix }| {
        Problem::new(format!("{user} needs {path}"), "it does not exist", *fix)
    }));
    refusals
}

fn enough_memory(facts: &Facts, config: &Config) -> Result<()> {
    let mebibytes = facts.memory_bytes >> 20;
    let reserves_by_hand = config.kubelet.setting("kube-reserved", "kubeReserved").is_some();
    if mebibytes >= LEAST_MEMORY_MIB || reserves_by_hand {
        return Ok(());
    }
    Err(Problem::new(
        "this machine has no memory left for pods",
        format!("it has {mebibytes} MiB, and a node needs at least {LEAST_MEMORY_MIB} MiB"),
        "Give it more memory, or reserve less with spec.kubelet.config.kubeReserved.",
    ))
}
