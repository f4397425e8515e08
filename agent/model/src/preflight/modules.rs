//! Whether the kernel modules that pods need can be loaded.

use crate::Problem;
use crate::config::Config;
use crate::facts::{Facts, KERNEL_MODULES};

/// Other modules bring these with them.
const DEPENDENCIES: [&str; 3] = ["bridge", "nf_conntrack", "nf_nat"];

/// The kernel loads most of these by itself when a pod first needs them.
pub fn needed(config: &Config) -> Vec<&'static str> {
    let mut names = KERNEL_MODULES.to_vec();
    names.push("veth");
    names.extend(DEPENDENCIES);
    if !config.hubs.is_empty() {
        names.extend(["tun", "nf_tables"]);
    }
    names
}

#[derive(Debug, Clone, Default)]
pub struct ModuleFiles {
    /// Those of [`needed`] that show no sign of being in the running kernel.
    pub not_loaded: Vec<&'static str>,
    /// The text of the running kernel's `modules.builtin`.
    pub built_in: String,
    /// The text of its `modules.dep`, if it has both files. A container has none.
    pub on_disk: Option<String>,
    /// Path and text of each `modprobe.d` file in force.
    pub modprobe_files: Vec<(String, String)>,
    /// The sysctl `kernel.modules_disabled` is set.
    pub loading_is_disabled: bool,
}

pub(super) fn refusals(files: &ModuleFiles, facts: &Facts) -> Vec<Problem> {
    let mut refusals = Vec::new();
    let mut absent = Vec::new();
    let mut too_late = Vec::new();
    for &name in files.not_loaded.iter().filter(|name| !lists(&files.built_in, name)) {
        let is_absent = match &files.on_disk {
            Some(index) => !lists(index, name),
            // The others may be built in, and leave no trace.
            None => KERNEL_MODULES.contains(&name),
        };
        if let Some(refusal) = blocked(name, &files.modprobe_files) {
            refusals.push(refusal);
        } else if is_absent && facts.extra_modules_package().is_none() {
            absent.push(name);
        } else if files.loading_is_disabled && files.on_disk.is_some() {
            too_late.push(name);
        }
    }
    if !absent.is_empty() {
        refusals.push(Problem::new(
            format!("pods need the kernel modules {}", absent.join(", ")),
            format!("/lib/modules/{} does not have them", facts.kernel),
            "If the kernel has been updated, reboot. Otherwise install its extra modules, such as Ubuntu's linux-modules-extra.",
        ));
    }
    if !too_late.is_empty() {
        refusals.push(Problem::new(
            format!("cannot load the kernel modules {}", too_late.join(", ")),
            "the sysctl kernel.modules_disabled is set",
            "List them in a file in /etc/modules-load.d, and reboot.",
        ));
    }
    refusals
}

/// modprobe takes a hyphen and an underscore for the same.
fn is_same(written: &str, name: &str) -> bool {
    written.replace('-', "_") == name
}

/// Each line of an index starts with a path such as `kernel/drivers/net/veth.ko.xz`.
fn lists(index: &str, name: &str) -> bool {
    let stems = index.lines().filter_map(|line| line.split(".ko").next()?.rsplit('/').next());
    stems.into_iter().any(|stem| is_same(stem, name))
}

/// A blacklist keeps a module from being loaded at boot and on demand, but not as a dependency.
fn blocked(name: &str, modprobe_files: &[(String, String)]) -> Option<Problem> {
    let blocks = |line: &&str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["blacklist", module, ..] => is_same(module, name) && !DEPENDENCIES.contains(&name),
        ["install", module, ..] => is_same(module, name) && !line.contains("modprobe"),
        _ => false,
    };
    let mut places = Vec::new();
    for (path, text) in modprobe_files {
        let lines = text.lines().filter(blocks);
        places.extend(lines.map(|line| format!("{path} says `{}`", line.trim())));
    }
    if places.is_empty() {
        return None;
    }
    Some(Problem::new(
        format!("the kernel module {name}, which pods need, is blocked"),
        places.join(", and "),
        "Remove those lines. Hardening guides such as CIS exempt hosts that run containers.",
    ))
}
