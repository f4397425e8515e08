//! The self-test's container. Its root is a snapshot of the very pause image that pods use, which is
//! in CRI's namespace. The container is in a namespace of its own.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use artifacts::files;
use model::runtime::SandboxSettings;
use model::self_test::{CONTAINER_NAME, CONTAINERD_NAMESPACE, container_spec, not_started};
use model::{Problem, Result, paths, text};
use prost::Message;
use tokio::time::sleep;
use tonic::{Code, Status};

use super::cri::{self, ImageDetails, KUBERNETES_NAMESPACE};
use super::native::*;
use crate::process::Command;
use crate::{remove_tree, system_files};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A binary that cannot run has exited by then.
const STEADY: Duration = Duration::from_millis(50);
const OUTPUT: &str = "/run/nodegraft/self-test.log";
const SIGKILL: u32 = 9;

async fn call<Reply: Message + Default + 'static>(
    namespace: &'static str,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Reply, Status> {
    cri::exchange_in(namespace, method, request, TIMEOUT).await
}

async fn on_container<Reply: Message + Default + 'static>(
    method: &'static str,
) -> Result<Reply, Status> {
    call(CONTAINERD_NAMESPACE, method, Named { name: CONTAINER_NAME.into() }).await
}

/// Leaves the container as far as it has come, for [`remove`].
pub async fn start(settings: &SandboxSettings, image: &ImageDetails) -> Result<()> {
    let rootfs = snapshot(settings, image).await;
    let rootfs = rootfs.map_err(|cause| not_started::at_snapshot(settings, &cause))?;
    let failed =
        |status: Status| not_started::at_runtime(settings, status.message(), may_lower_oom_score());
    create(settings, image, rootfs).await.map_err(failed)?;
    let process = on_container::<Number>(START_TASK).await.map_err(failed)?;
    tokio::select! {
        biased;
        exit = on_container::<Number>(WAIT_FOR_TASK) => {
            let output = text::last_lines(&system_files::text(OUTPUT), 2);
            Err(not_started::at_exit(settings, &image.name, exit.map_err(failed)?.value, &output))
        }
        () = until_steady(process.value) => Ok(()),
    }
}

async fn snapshot(
    settings: &SandboxSettings,
    image: &ImageDetails,
) -> Result<Vec<Vec<u8>>, String> {
    let request = SnapshotRequest {
        parent: image.chain_id.clone(),
        // No container in that namespace refers to it, so it would be collected.
        labels: [("containerd.io/gc.root".into(), "self-test".into())].into(),
        ..snapshot_name(settings)
    };
    let prepare =
        || call::<PrepareSnapshotResponse>(KUBERNETES_NAMESPACE, PREPARE_SNAPSHOT, request.clone());
    let mut prepared = prepare().await;
    if prepared.as_ref().is_err_and(|status| status.code() == Code::NotFound) {
        unpack(settings, image).await?;
        prepared = prepare().await;
    }
    Ok(prepared.map_err(|status| status.message().to_owned())?.mounts)
}

fn snapshot_name(settings: &SandboxSettings) -> SnapshotRequest {
    SnapshotRequest {
        snapshotter: settings.snapshotter.clone(),
        key: CONTAINER_NAME.into(),
        ..SnapshotRequest::default()
    }
}

/// As CRI does for the first pod.
async fn unpack(settings: &SandboxSettings, image: &ImageDetails) -> Result<(), String> {
    let record = call(KUBERNETES_NAMESPACE, GET_IMAGE, Named { name: image.id.clone() }).await;
    let GetImageResponse { image } = record.map_err(|status| status.message().to_owned())?;
    let connection = ["--address", paths::CONTAINERD_SOCKET, "--namespace", KUBERNETES_NAMESPACE];
    let unpack =
        ["snapshots", "--snapshotter", &settings.snapshotter, "unpack", &image.target.digest];
    let ctr = Command::new("ctr", connection.iter().chain(&unpack));
    ctr.run("", "").await.map_err(|problem| problem.cause)?;
    // containerd syncs its record of the layers but not their files, which a power cut would empty.
    let root = settings.root.clone();
    let synced = artifacts::blocking(move || {
        File::open(root).and_then(|root| Ok(nix::unistd::syncfs(root)?))
    });
    synced.await.map_err(|error| error.to_string())
}

async fn create(
    settings: &SandboxSettings,
    image: &ImageDetails,
    rootfs: Vec<Vec<u8>>,
) -> Result<(), Status> {
    let runc = &settings.runc;
    let options = RuncOptions {
        no_pivot_root: runc.no_pivot_root,
        no_new_keyring: runc.no_new_keyring,
        binary_name: runc.binary.clone(),
        root: runc.root.clone(),
        systemd_cgroup: runc.systemd_cgroup,
    };
    let options =
        Any { type_url: "containerd.runc.v1.Options".into(), value: options.encode_to_vec() };
    let container = Container {
        id: CONTAINER_NAME.into(),
        runtime: Runtime { name: settings.runtime_type.clone(), options },
        spec: Any {
            type_url: "types.containerd.io/opencontainers/runtime-spec/1/Spec".into(),
            value: container_spec(settings, &image.command, &image.env).to_string().into(),
        },
    };
    call::<()>(CONTAINERD_NAMESPACE, CREATE_CONTAINER, CreateContainerRequest { container })
        .await?;
    let task = CreateTaskRequest {
        container_id: CONTAINER_NAME.into(),
        rootfs,
        stdout: format!("file://{OUTPUT}"),
        stderr: format!("file://{OUTPUT}"),
        runtime_path: settings.runtime_path.clone(),
    };
    call(CONTAINERD_NAMESPACE, CREATE_TASK, task).await
}

/// Never resolves for a process that has exited.
async fn until_steady(process: u32) {
    let runs_image = || {
        let arguments = fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
        !arguments.is_empty() && !arguments.ends_with(b"runc\0init\0")
    };
    loop {
        let ran = runs_image();
        sleep(STEADY).await;
        if ran && runs_image() {
            return;
        }
    }
}

/// containerd runs as root like this process, so what the machine denies to one it denies to both.
fn may_lower_oom_score() -> bool {
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    let status = system_files::text("/proc/self/status");
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    effective.is_none_or(|mask| mask & CAP_SYS_RESOURCE != 0)
}

/// Removes whatever a [`start`] has left, also one that was cut off.
pub async fn remove(settings: &SandboxSettings) -> Result<()> {
    let unless_gone = |result: Result<(), Status>| match result {
        Err(status) if status.code() != Code::NotFound => Err(Problem::new(
            "cannot remove the self-test's container",
            status.message(),
            "Check `journalctl -u containerd`.",
        )),
        _ => Ok(()),
    };
    let kill = KillRequest { container_id: CONTAINER_NAME.into(), signal: SIGKILL };
    if call::<()>(CONTAINERD_NAMESPACE, KILL_TASK, kill).await.is_ok() {
        unless_gone(on_container(WAIT_FOR_TASK).await)?;
    }
    unless_gone(on_container(DELETE_TASK).await)?;
    unless_gone(on_container(DELETE_CONTAINER).await)?;
    let namespace = Named { name: CONTAINERD_NAMESPACE.into() };
    unless_gone(call(CONTAINERD_NAMESPACE, DELETE_NAMESPACE, namespace).await)?;
    match call(KUBERNETES_NAMESPACE, REMOVE_SNAPSHOT, snapshot_name(settings)).await {
        // No such snapshotter has loaded.
        Err(status) if status.code() == Code::InvalidArgument => {}
        removed => unless_gone(removed)?,
    }

    let runc = &settings.runc.root;
    let parents = [
        Path::new(&settings.root).join("io.containerd.runtime.v2.task"),
        Path::new(&settings.state).join("io.containerd.runtime.v2.task"),
        if runc.is_empty() { "/run/containerd/runc".into() } else { runc.into() },
    ];
    for parent in parents {
        remove_tree::remove_if_empty(&parent.join(CONTAINERD_NAMESPACE));
    }
    files::remove(Path::new(OUTPUT))
}
