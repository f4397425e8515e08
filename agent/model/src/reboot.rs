//! Whether a machine needs a reboot.

use jiff::Timestamp;

use crate::nvidia::{self, NvidiaFacts};

/// The files with which Debian and Ubuntu, SUSE and Amazon Linux say that an update needs one.
pub const FLAGS: [&str; 3] =
    ["/run/reboot-required", "/run/reboot-needed", "/run/smart-restart/reboot-hint-marker"];

pub struct InstalledKernel {
    pub release: String,
    /// When its image was put on this machine.
    pub written: Timestamp,
}

pub struct BootFacts {
    pub running_kernel: String,
    pub booted: Timestamp,
    pub kernels: Vec<InstalledKernel>,
    /// Those of [`FLAGS`] that exist.
    pub flags: Vec<&'static str>,
}

/// Orders kernel releases. The number of the distribution, as in `.el8_10`, is no part of the version.
pub fn release_numbers(release: &str) -> Vec<u64> {
    let ends = [".el", ".amzn"].into_iter().filter_map(|tag| release.find(tag));
    let release = &release[..ends.min().unwrap_or(release.len())];
    release.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
}

/// A kernel that was there at the boot is no reason: the boot loader has passed it over once, and would
/// again. `gpus` is given where nodegraft looks after them.
pub fn reasons(boot: &BootFacts, gpus: Option<&NvidiaFacts>) -> Vec<String> {
    let running = release_numbers(&boot.running_kernel);
    let waiting = boot.kernels.iter().filter(|kernel| {
        kernel.written > boot.booted && release_numbers(&kernel.release) >= running
    });
    let newest = waiting.max_by_key(|kernel| release_numbers(&kernel.release));
    let mut reasons =
        Vec::from_iter(newest.map(|kernel| format!("the kernel {} is installed", kernel.release)));
    reasons.extend(boot.flags.iter().map(|flag| format!("the system has set {flag}")));
    let driver = gpus.filter(|found| nvidia::reboot_helps(found));
    reasons.extend(driver.map(|_| "the GPU driver waits to be loaded".to_owned()));
    reasons
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_kernel(release: &str, written: i64) -> Vec<String> {
        let at = |second| Timestamp::from_second(second).unwrap();
        let boot = BootFacts {
            running_kernel: "6.1.0-9-amd64".into(),
            booted: at(100),
            kernels: vec![InstalledKernel { release: release.into(), written: at(written) }],
            flags: Vec::new(),
        };
        reasons(&boot, None)
    }

    #[test]
    fn an_update_of_enterprise_linux_is_newer_than_its_first_kernel() {
        let [first, update] = ["4.18.0-553.el8_10.x86_64", "4.18.0-553.5.1.el8_10.x86_64"];
        assert!(release_numbers(update) > release_numbers(first));
    }

    #[test]
    fn a_kernel_counts_if_it_has_come_since_the_boot_and_is_no_older() {
        assert_eq!(with_kernel("6.1.0-10-amd64", 101), ["the kernel 6.1.0-10-amd64 is installed"]);
        assert_eq!(with_kernel("6.1.0-9-amd64", 101).len(), 1);
        assert_eq!(with_kernel("6.1.0-10-amd64", 99), [""; 0]);
        assert_eq!(with_kernel("6.1.0-8-amd64", 101), [""; 0]);
    }
}
