//! The processes through which containerd holds pods.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::processes;

pub fn of_pods() -> Vec<i32> {
    let own_mounts = fs::read_link("/proc/self/ns/mnt").ok();
    let address = format!("\0-address\0{}\0", model::paths::CONTAINERD_SOCKET);
    let is_pod_shim = |(id, line): &(i32, String)| {
        line.split('\0').next().is_some_and(|binary| binary.contains("containerd-shim-"))
            && line.contains("\0-namespace\0k8s.io\0")
            && line.contains(&address)
            // A cluster inside a container has the same arguments.
            && fs::read_link(format!("/proc/{id}/ns/mnt")).ok() == own_mounts
    };
    processes::each("cmdline").filter(is_pod_shim).map(|(id, _)| id).collect()
}

/// Kills the shims that have no child. containerd loses track of a shim whose pod was cancelled as
/// it started.
pub fn kill_empty() {
    for id in of_pods() {
        let parent = format!("\nPPid:\t{id}\n");
        if !processes::each("status").any(|(_, status)| status.contains(&parent)) {
            let _ = kill(Pid::from_raw(id), Signal::SIGKILL);
        }
    }
}
