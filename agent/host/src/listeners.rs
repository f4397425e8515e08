//! The ports on which pods of the host's own network listen.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use model::Result;
use model::firewall::allow::PortRange;

use crate::netlink::sockets::{self, Listener};
use crate::processes;

/// Remembers whose each socket is, so that the processes are searched only when there is a new one.
#[derive(Default)]
pub struct PodListeners {
    is_pods: BTreeMap<u32, bool>,
}

/// A user can name a cgroup as they like, but only within their own slice.
fn is_pod(cgroups: &str) -> bool {
    cgroups.lines().filter_map(|line| line.splitn(3, ':').nth(2)).any(|path| {
        path.contains("kubepods")
            && !["/user.slice", "/system.slice"].iter().any(|slice| path.starts_with(slice))
    })
}

/// Each with its address, unless it listens on all. Such a one is left out where one of the host's own
/// services has the same port, since a call might go to that.
fn of_pods(
    all: &[Listener],
    is_pods: impl Fn(&Listener) -> bool,
) -> BTreeSet<(Option<Ipv4Addr>, PortRange)> {
    let (pods, hosts): (Vec<_>, Vec<_>) = all.iter().partition(|listener| is_pods(listener));
    let open = |listener: &Listener| match listener.address {
        address if address.is_unspecified() => {
            let is_shared = hosts.iter().any(|other| other.port == listener.port);
            if is_shared { None } else { Some((None, listener.port)) }
        }
        IpAddr::V4(address) => Some((Some(address), listener.port)),
        IpAddr::V6(_) => None,
    };
    pods.into_iter().filter_map(open).collect()
}

impl PodListeners {
    pub fn find(&mut self) -> Result<BTreeSet<(Option<Ipv4Addr>, PortRange)>> {
        let mut all = sockets::listeners()?;
        all.retain(|listener| !listener.address.is_loopback());
        if all.iter().any(|listener| !self.is_pods.contains_key(&listener.inode)) {
            let pods = processes::each("cgroup").filter(|(_, cgroups)| is_pod(cgroups));
            let held = BTreeSet::from_iter(pods.flat_map(|(id, _)| processes::sockets_of(id)));
            let owner = |listener: &Listener| (listener.inode, held.contains(&listener.inode));
            self.is_pods = all.iter().map(owner).collect();
        }
        Ok(of_pods(&all, |listener| self.is_pods[&listener.inode]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_cannot_pass_for_a_pod() {
        assert!(is_pod("0::/kubepods.slice/kubepods-besteffort.slice/cri-containerd-1.scope\n"));
        assert!(is_pod("2:cpu:/\n1:name=systemd:/edge.slice/edge-kubepods.slice/a.scope\n"));
        assert!(!is_pod("0::/user.slice/user-1000.slice/user@1000.service/kubepods.slice\n"));
        assert!(!is_pod("0::/system.slice/ssh.service\n"));
    }

    #[test]
    fn a_pod_opens_no_port_of_the_hosts() {
        let at = |address: &str, port, inode| Listener {
            address: address.parse().unwrap(),
            port: PortRange::tcp(port),
            inode,
        };
        let all = [
            at("0.0.0.0", 22, 0),
            at("::", 22, 1),
            at("192.0.2.1", 80, 0),
            at("169.254.170.23", 80, 1),
            at("::", 9100, 1),
        ];
        let expected =
            [(None, PortRange::tcp(9100)), (Some([169, 254, 170, 23].into()), PortRange::tcp(80))];
        assert_eq!(of_pods(&all, |listener| listener.inode == 1), expected.into());
    }
}
