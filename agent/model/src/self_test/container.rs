//! A container like a pod's sandbox.

use serde_json::{Value, json};

use crate::runtime::SandboxSettings;

/// kubelet stops whatever it does not know in `k8s.io`.
pub const CONTAINERD_NAMESPACE: &str = "nodegraft-self-test";
pub const CONTAINER_NAME: &str = "nodegraft-self-test";

/// An OCI runtime spec that needs of the kernel what every pod does: namespaces, cgroups, seccomp and
/// a lowered OOM score.
pub fn container_spec(settings: &SandboxSettings, command: &[String], env: &[String]) -> Value {
    let mount = |kind: &str, path: &str, options: &[&str]| json!({"type": kind, "source": kind, "destination": path, "options": options});
    let cgroup = if settings.runc.systemd_cgroup {
        "system.slice:nodegraft:self-test".to_owned()
    } else {
        format!("/{CONTAINER_NAME}")
    };
    let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({"type": kind}));
    let mut spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": true},
        "process": {
            "args": command,
            "env": env,
            "cwd": "/",
            "user": {"uid": 65535, "gid": 65535},
            "capabilities": {},
            "noNewPrivileges": true,
        },
        "mounts": [
            mount("proc", "/proc", &["nosuid", "noexec", "nodev"]),
            mount("tmpfs", "/dev", &["nosuid", "mode=755", "size=64k"]),
            mount("devpts", "/dev/pts", &["nosuid", "noexec", "newinstance"]),
            mount("mqueue", "/dev/mqueue", &["nosuid", "noexec", "nodev"]),
            mount("sysfs", "/sys", &["nosuid", "noexec", "nodev", "ro"]),
        ],
        "linux": {
            "cgroupsPath": cgroup,
            "namespaces": namespaces,
            "resources": {
                "devices": [{"allow": false, "access": "rwm"}],
                "memory": {"limit": 128 << 20},
                "pids": {"limit": 1024},
                "cpu": {"shares": 1024},
            },
            "seccomp": {
                "defaultAction": "SCMP_ACT_ALLOW",
                "syscalls": [{"names": ["reboot"], "action": "SCMP_ACT_ERRNO"}],
            },
        },
    });
    if !settings.restricts_oom_score {
        spec["process"]["oomScoreAdj"] = (-998).into();
    }
    spec
}
