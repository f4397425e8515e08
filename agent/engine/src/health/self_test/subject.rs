//! The node that is tested.

use std::net::SocketAddr;

use cluster::NodeClient;
use host::firewall::owners_tables;
use host::{interfaces, watch};
use model::cluster::Cluster;
use model::components::Inputs;
use model::config::Config;
use model::firewall::FirewallSettings;
use model::firewall::obstacles::OwnersTable;
use model::self_test::{Part, PodDns};
use model::skips::Skip;
use model::{Digest, paths};

use super::saved;

pub struct Subject<'a> {
    pub(super) config: &'a Config,
    pub(super) cluster: &'a Cluster,
    pub(super) api: &'a NodeClient,
    pub(super) dns: PodDns,
    /// `None` on a routed network.
    pub(super) firewall: Option<FirewallSettings>,
    pub(super) has_deliberate_denial: bool,
    owners_rules: Digest,
}

impl<'a> Subject<'a> {
    /// `None` where the test is switched off, and during the trial of a new binary, whose findings are
    /// compared with those of one that may have had no such test.
    pub async fn of(inputs: &'a Inputs, api: &'a NodeClient) -> Option<Self> {
        Self::under(&owners_tables().await, inputs, api)
    }

    /// The same, with the owner's firewall rules at hand.
    pub fn under(tables: &[OwnersTable], inputs: &'a Inputs, api: &'a NodeClient) -> Option<Self> {
        let config = inputs.config.as_ref()?;
        let cluster = inputs.cluster.as_ref()?;
        if config.skips.contains(&Skip::SelfTest) || inputs.facts.agent_is_unconfirmed {
            return None;
        }
        let obstacles = inputs.traffic().map(|traffic| traffic.obstacles(tables));
        Some(Self {
            config,
            cluster,
            api,
            dns: PodDns::of(&inputs.facts, cluster, &config.kubelet),
            firewall: inputs.firewall_settings(),
            has_deliberate_denial: obstacles
                .iter()
                .flatten()
                .any(|each| each.is_deliberate && each.blocks_pods),
            owners_rules: Digest::of(format!("{tables:?}")),
        })
    }

    pub(super) fn api_service(&self) -> SocketAddr {
        SocketAddr::new(self.cluster.connection.api_service_address(), 443)
    }

    pub(super) fn dns_service(&self) -> Option<SocketAddr> {
        self.dns.cluster_server.map(|server| SocketAddr::new(server.into(), 53))
    }

    /// When this changes, the part's last result may no longer hold.
    pub(super) fn circumstances(&self, part: Part) -> Digest {
        let on_host =
            || (interfaces::all_name_servers_in(&self.dns.resolv_conf), self.dns_service());
        Digest::of(match part {
            Part::Container => {
                format!("{:?}", watch::invocation_link(paths::CONTAINERD_UNIT).read_link().ok())
            }
            Part::Host => format!("{:?}", on_host()),
            Part::Pod => {
                let mut of_host = saved::findings();
                of_host.retain(|finding| Part::Host.checks().contains(&finding.check.as_str()));
                of_host.sort_by(|one, other| one.check.cmp(&other.check));
                let verdicts = Vec::from_iter(of_host.iter().map(|each| each.outcome.verdict()));
                format!("{:?}", (on_host(), verdicts, &self.owners_rules, &self.firewall))
            }
        })
    }
}
