//! The name servers that pods get under `dnsPolicy: Default`, as CoreDNS does.

use std::net::IpAddr;

use crate::{Problem, Result};

/// kubelet drops the rest.
const MOST: usize = 3;

/// Those of the file's `servers` that a pod can call.
pub fn pods_name_servers(servers: &[IpAddr]) -> Vec<IpAddr> {
    let is_outside_pod = |server: &IpAddr| !server.is_loopback() && !server.is_unspecified();
    servers.iter().copied().take(MOST).filter(is_outside_pod).collect()
}

/// A machine may do without any.
pub fn check_name_servers(resolv_conf: &str, servers: &[IpAddr]) -> Result<()> {
    match servers.first() {
        Some(first) if pods_name_servers(servers).is_empty() => Err(Problem::new(
            "pods cannot use this machine's name server",
            format!("{resolv_conf} names {first}, which in a pod is the pod itself"),
            "List the upstream name servers in a file of their own, and set spec.kubelet.config.resolvConf to it. \
             NetworkManager keeps one at /run/NetworkManager/no-stub-resolv.conf.",
        )),
        _ => Ok(()),
    }
}
