//! The machine's kernels, and its reboot.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use artifacts::files;
use jiff::Timestamp;
use model::Result;
use model::reboot::{self, BootFacts, InstalledKernel};
use sysinfo::System;

use crate::process::Command;
use crate::units;

/// Without the rescue image of Enterprise Linux, whose name has the machine's ID in place of a version.
pub fn installed_kernels() -> Vec<InstalledKernel> {
    let kernel = |image: &Path| {
        let release = image.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.to_owned();
        // A package keeps the modification time of its build, and a chmod moves the time of change.
        let metadata = image.metadata().ok()?;
        let born = metadata.created().ok().and_then(|time| Timestamp::try_from(time).ok());
        let written = born.or(Timestamp::from_second(metadata.ctime()).ok())?;
        Some(InstalledKernel { release, written })
    };
    let images = files::list(Path::new("/boot"));
    let kernels = images.iter().filter_map(|image| kernel(image));
    kernels.filter(|kernel| !kernel.release.contains("rescue")).collect()
}

pub fn facts() -> BootFacts {
    let booted = Timestamp::from_second(System::boot_time().cast_signed());
    BootFacts {
        running_kernel: System::kernel_version().unwrap_or_default(),
        booted: booted.unwrap_or(Timestamp::MAX),
        kernels: installed_kernels(),
        flags: reboot::FLAGS.into_iter().filter(|flag| Path::new(flag).exists()).collect(),
    }
}

/// Returns once systemd has begun to shut down.
pub async fn reboot() -> Result<()> {
    let fix = "See `systemd-inhibit --list` for what holds it back.";
    let asked = Command::new("systemctl", ["reboot"]).run("systemd does not reboot", fix).await;
    // The shutdown may end systemctl before it has answered.
    if asked.is_err() && units::is_shutting_down().await.unwrap_or(true) { Ok(()) } else { asked }
}
