//! What `/proc` tells about other processes.

use std::fs;

/// Each process's ID and the content of one of its files in `/proc`.
pub(crate) fn each(file: &str) -> impl Iterator<Item = (i32, String)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        Some((id, String::from_utf8_lossy(&fs::read(entry.path().join(file)).ok()?).into_owned()))
    })
}

/// The inodes of the sockets that a process has open.
pub(crate) fn sockets_of(id: i32) -> impl Iterator<Item = u32> {
    fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten().flatten().filter_map(|entry| {
        let target = entry.path().read_link().ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

/// The name and ID of a process that has the socket open.
pub(crate) fn owner_of_socket(inode: u32) -> Option<(String, i32)> {
    let (id, name) = each("comm").find(|(id, _)| sockets_of(*id).any(|held| held == inode))?;
    Some((name.trim().to_owned(), id))
}

/// The systemd service that a process belongs to.
pub(crate) fn service_of(id: i32) -> Option<String> {
    let cgroups = fs::read_to_string(format!("/proc/{id}/cgroup")).ok()?;
    cgroups.split(['/', '\n']).rfind(|part| part.ends_with(".service")).map(Into::into)
}

pub fn is_running(command: &str) -> bool {
    each("comm").any(|(_, name)| name.trim_end() == command)
}

/// The name of a process that has bound the UDP port, unless systemd holds it for a socket unit.
pub fn on_udp_port(port: u16) -> model::Result<Option<String>> {
    let Some(inodes) = crate::netlink::sockets::udp_inodes(port)? else {
        // If the port is taken, the socket unit fails to start and says so.
        tracing::warn!("cannot tell whether UDP port {port} is free: the kernel has no udp_diag");
        return Ok(None);
    };
    let holds = |id: i32, inode: u32| sockets_of(id).any(|held| held == inode);
    // Across a reload, systemd before 249 keeps only one of a unit's sockets on the same port.
    if inodes.is_empty() || inodes.iter().any(|&inode| holds(1, inode)) {
        return Ok(None);
    }
    Ok(owner_of_socket(inodes[0]).map(|(name, _)| name))
}
