//! What a machine says of itself, before it becomes a hub.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use model::{Result, Version, paths};

use crate::hub_unit::{KUBECONFIG, UNIT};
use crate::ssh::SshClient;
use crate::terminal::printable_line;

#[derive(Debug, Default)]
pub struct Survey {
    /// That of its hub in the overlay.
    pub hub_name: String,
    pub machine_id: String,
    pub has_systemd: bool,
    pub is_overlay_node: bool,
    /// A package brings nodegraft and its units.
    pub is_packaged: bool,
    /// A node's repair keeps its nodegraft as it is.
    pub is_node: bool,
    pub agent_version: Option<Version>,
    pub agent_digest: String,
    pub network: HostNetwork,
    /// Each empty if the file is missing.
    pub config: String,
    pub kubeconfig_without_token: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct HostNetwork {
    /// Without the default route, and those of a hub.
    pub routes: Vec<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub addresses: Vec<Ipv4Addr>,
}

impl Survey {
    pub async fn of(ssh: &SshClient) -> Result<Self> {
        let read = |path| format!("cat {path}");
        let exists = |path: &str| format!("ls -d {path}");
        let [
            name,
            machine_id,
            systemd,
            overlay,
            package,
            ledger,
            version,
            digest,
            routes,
            trie,
            config,
            kubeconfig,
        ] = ssh
            .outputs([
                "uname -n".into(),
                read("/etc/machine-id"),
                exists("/run/systemd/system"),
                exists(paths::OVERLAY_ENROLMENT),
                exists(&paths::packaged_unit_file(UNIT)),
                exists(&format!("{}/ledger.json", paths::STATE_DIR)),
                format!("{} --version </dev/null", paths::AGENT),
                format!("sha256sum <{}", paths::AGENT),
                read("/proc/net/route"),
                read("/proc/net/fib_trie"),
                read(paths::HUB_CONFIG),
                format!("grep -v '^ *token:' {KUBECONFIG}"),
            ])
            .await?;
        Ok(Self {
            hub_name: format!("hub.{}", printable_line(name.trim()).to_lowercase()),
            machine_id: machine_id.trim().into(),
            has_systemd: !systemd.is_empty(),
            is_overlay_node: !overlay.is_empty(),
            is_packaged: !package.is_empty(),
            is_node: !ledger.is_empty(),
            agent_version: Version::find(&version),
            agent_digest: digest.split(' ').next().unwrap_or_default().into(),
            network: HostNetwork::parse(&routes, &trie),
            config,
            kubeconfig_without_token: kubeconfig,
        })
    }

    /// Whether something else answers for its nodegraft.
    pub fn has_managed_agent(&self) -> bool {
        self.agent_version.is_some() && (self.is_packaged || self.is_node)
    }
}

impl HostNetwork {
    /// From the kernel's own files, since a host need not have `ip`.
    fn parse(routes: &str, trie: &str) -> Self {
        let address = |hex| Some(Ipv4Addr::from(u32::from_str_radix(hex, 16).ok()?.to_le_bytes()));
        let route = |line| match str::split_whitespace(line).collect::<Vec<_>>()[..] {
            [link, to, via, _, _, _, _, mask, ..] if link != paths::HUB_INTERFACE => {
                Some((Ipv4Net::with_netmask(address(to)?, address(mask)?).ok()?, address(via)?))
            }
            _ => None,
        };
        // A VPN often takes the default route as two halves.
        let (default, routes): (Vec<_>, Vec<_>) =
            routes.lines().filter_map(route).partition(|(to, _)| to.prefix_len() <= 1);
        let own = trie
            .lines()
            .zip(trie.lines().skip(1))
            .filter(|(_, next)| next.trim() == "/32 host LOCAL");
        let own = own.filter_map(|(leaf, _)| leaf.split_whitespace().last()?.parse().ok());
        let mut addresses: Vec<Ipv4Addr> =
            own.filter(|own: &Ipv4Addr| !own.is_loopback()).collect();
        addresses.sort();
        addresses.dedup();
        Self {
            routes: routes.into_iter().map(|(to, _)| to).collect(),
            gateway: default.first().map(|(_, via)| *via),
            addresses,
        }
    }

    /// The most exact route that leads there.
    pub fn route_to(&self, address: Ipv4Addr) -> Option<Ipv4Net> {
        self.routes
            .iter()
            .copied()
            .filter(|to| to.contains(&address))
            .max_by_key(Ipv4Net::prefix_len)
    }

    /// Its own address on the network of `neighbour`, else on its gateway's, else any.
    pub fn address_towards(&self, neighbour: Option<Ipv4Addr>) -> Option<Ipv4Addr> {
        let mut networks =
            [neighbour, self.gateway].into_iter().filter_map(|to| self.route_to(to?));
        let own =
            networks.find_map(|network| self.addresses.iter().find(|own| network.contains(*own)));
        own.or(self.addresses.first()).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTES: &str = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\n\
        eth0\t00000000\t010200C0\t0003\t0\t0\t0\t00000000\t0\n\
        docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\n\
        graft-hub\t0000C80A\t00000000\t0001\t0\t0\t100\t00F0FFFF\t0\n\
        eth0\t000200C0\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\n";
    const TRIE: &str = "Local:\n  |-- 127.0.0.1\n     /32 host LOCAL\n  |-- 172.17.0.1\n     /32 host LOCAL\n  \
        |-- 192.0.2.0\n     /24 link UNICAST\n  |-- 192.0.2.7\n     /32 host LOCAL\n";

    #[test]
    fn the_kernels_files_give_the_routes_and_addresses() {
        let network = HostNetwork::parse(ROUTES, TRIE);
        assert_eq!(format!("{:?}", network.routes), "[172.17.0.0/16, 192.0.2.0/24]");
        assert_eq!(format!("{:?}", network.addresses), "[172.17.0.1, 192.0.2.7]");
        assert_eq!(network.address_towards(None), "192.0.2.7".parse().ok());
        assert_eq!(network.address_towards("172.17.0.9".parse().ok()), "172.17.0.1".parse().ok());
    }
}
