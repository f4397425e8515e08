//! Creates the persistent TUN device. The kernel offers that by ioctl, and not over netlink.

use std::io;
use std::os::fd::AsRawFd;

use model::{Problem, Result};
use nix::errno::Errno;
use nix::libc;
use tun_rs::{DeviceBuilder, SyncDevice};

/// `owner` may then attach any number of queues, without privilege.
pub fn create(name: &str, owner: u32) -> Result<()> {
    let create = || {
        let device = DeviceBuilder::new()
            .name(name)
            .multi_queue(true)
            .inherit_enable_state()
            .build_sync()?;
        set_owner(&device, owner)?;
        // Until this call the device goes with the process, so none is left without its owner.
        device.persist()
    };
    create().map_err(|error| {
        let fix = "Check that the kernel has TUN devices: `modprobe tun` must work.";
        Problem::new(format!("cannot create the interface {name}"), error.to_string(), fix)
    })
}

/// tun-rs's own `user` passes a pointer where the kernel takes the ID itself.
#[allow(unsafe_code)]
fn set_owner(device: &SyncDevice, owner: u32) -> io::Result<()> {
    // SAFETY: The descriptor is open, and TUNSETOWNER takes an integer and touches no memory.
    let result =
        unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(owner)) };
    Errno::result(result)?;
    Ok(())
}
