//! The Container Device Interface file, from which containerd learns each GPU's device nodes and
//! the driver's libraries. NVIDIA's toolkit writes it.

use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::process::{Output, Stdio};
use std::time::Duration;
use std::{fs, io};

use nix::sys::stat;
use tokio::process::Command;

use crate::inventory::CDI_FILE as FILE;

pub const TOOL: &str = "nvidia-ctk";
/// A vendor name of our own, so that the file cannot clash with the toolkit's or an administrator's.
const VENDOR: &str = "nodegraft.io";
const DIRECTORY: &str = "/run/cdi";
const BY_NUMBER: &str = "/dev/char";
/// containerd must never see half a file.
const STAGED: &str = "/run/nodegraft-gpu/cdi.json";

/// No GPU is watched while the tool runs.
const TIMEOUT: Duration = Duration::from_secs(120);

pub fn name(uuid: &str) -> String {
    format!("{VENDOR}/gpu={uuid}")
}

/// The devices that the file has now.
pub fn described() -> Vec<String> {
    let file: serde_json::Value =
        serde_json::from_slice(&fs::read(FILE).unwrap_or_default()).unwrap_or_default();
    let devices = file["devices"].as_array().into_iter().flatten();
    devices.filter_map(|device| Some(device["name"].as_str()?.to_owned())).collect()
}

pub fn withdraw() {
    let _ = fs::remove_file(FILE);
}

/// One lost GPU fails the whole description, so the second try names the `healthy` ones.
pub fn generate(healthy: &[&str]) -> Result<(), String> {
    // CUDA would make /dev/nvidia-uvm at its first use, which is too late for the file.
    if let Err(error) = tool(&["system", "create-device-nodes", "--control-devices"], &[]) {
        log::info!("{error}");
    }
    if let Err(error) = link_by_number() {
        log::warn!("cannot link the GPUs in {BY_NUMBER}: {error}");
    }
    let output = format!("--output={STAGED}");
    let vendor = format!("--vendor={VENDOR}");
    let arguments =
        ["cdi", "generate", "--format=json", "--device-name-strategy=uuid", &vendor, &output];
    let named: Vec<_> = healthy.iter().map(|uuid| format!("--device-id={uuid}")).collect();
    tool(&arguments, &[]).or_else(|error| tool(&arguments, &named).map_err(|_| error))?;
    let moved = fs::create_dir_all(DIRECTORY).and_then(|()| fs::rename(STAGED, FILE));
    moved.map_err(|error| format!("cannot write {FILE}: {error}"))
}

/// runc before 1.1.7 tells systemd only of devices that have such a link, and NVIDIA's driver makes
/// none. The next reload of systemd would then take the GPUs from running containers.
fn link_by_number() -> io::Result<()> {
    fs::create_dir_all(BY_NUMBER)?;
    for entry in fs::read_dir("/dev")?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"nvidia")
            && let Ok(found) = entry.metadata()
            && found.file_type().is_char_device()
        {
            let device = found.rdev();
            let link = format!("{BY_NUMBER}/{}:{}", stat::major(device), stat::minor(device));
            if fs::symlink_metadata(&link).is_err() {
                symlink(entry.path(), link)?;
            }
        }
    }
    Ok(())
}

fn tool(arguments: &[&str], more: &[String]) -> Result<(), String> {
    let mut command = Command::new(TOOL);
    command.args(arguments).args(more).stdin(Stdio::null()).env_remove("NOTIFY_SOCKET");
    let output =
        output_within(TIMEOUT, command).map_err(|error| format!("cannot run {TOOL}: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    // Its log lines begin with the time, which would make a repeated error look new.
    let last = stderr.lines().next_back().unwrap_or_default();
    Err(format!("{TOOL} said: {}", last.split_once("msg=").map_or(last, |(_, message)| message)))
}

fn output_within(limit: Duration, mut command: Command) -> io::Result<Output> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime
        .block_on(async { tokio::time::timeout(limit, command.kill_on_drop(true).output()).await? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_that_hangs_is_given_up() {
        let mut command = Command::new("sleep");
        command.arg("600");
        let error = output_within(Duration::from_millis(1), command).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}
