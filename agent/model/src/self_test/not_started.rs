//! Why the container has not started, by the step that has failed.

use crate::Problem;
use crate::runtime::SandboxSettings;

const WHAT: &str = "containerd cannot start a container on this machine";

pub fn at_snapshot(settings: &SandboxSettings, cause: &str) -> Problem {
    let SandboxSettings { root, snapshotter, .. } = settings;
    Problem::new(
        WHAT,
        format!("the snapshotter {snapshotter} has failed: {cause}"),
        format!(
            "Put {root} on ext4 or XFS with free space, or name another snapshotter in spec.containerd.config."
        ),
    )
}

/// runc does not say that it is the OOM score, so `may_lower_oom_score` tells.
pub fn at_runtime(settings: &SandboxSettings, cause: &str, may_lower_oom_score: bool) -> Problem {
    if !may_lower_oom_score && !settings.restricts_oom_score {
        return Problem::new(
            WHAT,
            format!("it lacks CAP_SYS_RESOURCE, which a pod's OOM score needs: {cause}"),
            "If this machine is a container, give it that capability. Or set CRI's restrict_oom_score_adj to true in spec.containerd.config.",
        );
    }
    Problem::new(
        WHAT,
        cause,
        format!(
            "Correct what it names. Check the runtime in spec.containerd.config, and that {} can hold overlay mounts. `journalctl -u containerd` has more.",
            settings.root
        ),
    )
}

pub fn at_exit(settings: &SandboxSettings, image: &str, status: u32, output: &str) -> Problem {
    Problem::new(
        WHAT,
        format!("{image} has exited at once, with status {status}. {output}").trim_end(),
        format!(
            "Check that no security policy and no noexec mount keeps binaries in {} from running. \
             If a crash has damaged the image, remove it with `crictl rmi` and run `nodegraft repair`.",
            settings.root
        ),
    )
}
