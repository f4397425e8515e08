//! The kernel's cgroup controllers, namespaces and seccomp.

use std::collections::BTreeSet;

use crate::Problem;
use crate::facts::{Cgroup, Facts};

pub const V1_CONTROLLERS: [&str; 7] =
    ["cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids"];
/// The work of the other three is part of cgroup v2 itself.
const V2_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

/// The kinds that every pod has, as `/proc` names them.
pub const NAMESPACES: [&str; 5] = ["ipc", "mnt", "net", "pid", "uts"];

#[derive(Debug, Clone, Default)]
pub struct KernelFeatures {
    /// Those that are enabled and mounted.
    pub controllers: BTreeSet<String>,
    /// The kinds that the kernel was built without.
    pub missing_namespaces: Vec<&'static str>,
    /// The kinds whose sysctl allows none.
    pub forbidden_namespaces: Vec<&'static str>,
    pub lacks_seccomp: bool,
}

pub(super) fn refusals(kernel: &KernelFeatures, facts: &Facts) -> Vec<Problem> {
    let mut refusals = Vec::from_iter(missing_controllers(kernel, facts.cgroup));
    let mut not_built =
        Vec::from_iter(kernel.missing_namespaces.iter().map(|kind| format!("{kind} namespaces")));
    if kernel.lacks_seccomp {
        not_built.push("seccomp".into());
    }
    if !not_built.is_empty() {
        refusals.push(Problem::new(
            format!("the kernel {} cannot run containers", facts.kernel),
            format!("it was built without {}", not_built.join(", ")),
            "Boot the distribution's own kernel.",
        ));
    }
    refusals.extend(kernel.forbidden_namespaces.iter().map(|kind| {
        let key = format!("user.max_{kind}_namespaces");
        Problem::new(
            format!("pods cannot have {kind} namespaces"),
            format!("the sysctl {key} is 0"),
            format!("Take it out of /etc/sysctl.d, and run `sysctl -w {key}=65536`."),
        )
    }));
    refusals
}

fn missing_controllers(kernel: &KernelFeatures, version: Cgroup) -> Option<Problem> {
    let needed: &[&str] = match version {
        Cgroup::V1 => &V1_CONTROLLERS,
        Cgroup::V2 => &V2_CONTROLLERS,
    };
    let missing =
        Vec::from_iter(needed.iter().copied().filter(|name| !kernel.controllers.contains(*name)));
    if missing.is_empty() {
        return None;
    }
    let mut fix = "Take any cgroup_disable= off the kernel's command line, and reboot.".to_owned();
    if missing.contains(&"memory") {
        fix += " On a Raspberry Pi, add cgroup_enable=memory to /boot/firmware/cmdline.txt.";
    }
    Some(Problem::new(
        "kubelet cannot limit pods on this machine",
        format!("these cgroup controllers are missing: {}", missing.join(", ")),
        fix,
    ))
}
