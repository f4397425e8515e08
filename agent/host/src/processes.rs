//! What `/proc` tells about other processes.

use std::fs;
use std::path::PathBuf;

/// Each process's ID and the content of one of its files in `/proc`.
pub(crate) fn each(file: &str) -> impl Iterator<Item = (i32, String)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        Some((id, String::from_utf8_lossy(&fs::read(entry.path().join(file)).ok()?).into_owned()))
    })
}

pub fn is_running(command: &str) -> bool {
    each("comm").any(|(_, name)| name.trim_end() == command)
}

/// The name of a process that has bound the UDP port, unless systemd holds it for a socket unit.
pub fn on_udp_port(port: u16) -> Option<String> {
    let tables = ["/proc/net/udp", "/proc/net/udp6"].map(crate::system_files::text).join("\n");
    let socket = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, _, _, _, _, _, _, inode, ..] if local.ends_with(&format!(":{port:04X}")) => {
            Some(PathBuf::from(format!("socket:[{inode}]")))
        }
        _ => None,
    };
    let holds = |id: i32, socket: &PathBuf| {
        let mut descriptors =
            fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten().flatten();
        descriptors.any(|fd| fd.path().read_link().is_ok_and(|target| target == *socket))
    };
    let sockets = Vec::from_iter(tables.lines().filter_map(socket));
    // Across a reload, systemd before 249 keeps only one of a unit's sockets on the same port.
    if sockets.iter().any(|socket| holds(1, socket)) {
        return None;
    }
    let socket = sockets.first()?;
    each("comm").find(|(id, _)| holds(*id, socket)).map(|(_, name)| name.trim().to_owned())
}
