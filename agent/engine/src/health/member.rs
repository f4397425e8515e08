//! The checks of the node as a member of its cluster. Each is skipped when one before it has failed.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use cluster::{Node, Readiness};
use futures::future::try_join_all;
use host::interfaces;
use identity::Intent;
use jiff::{SignedDuration, Timestamp};
use model::config::{Config, Provider};
use model::facts::Facts;
use model::health::{self, Check};
use model::ledger::Ledger;
use model::{Problem, Result, checks, paths};
use net::Http;
use overlay::control::{self, Netcheck, Request};

use crate::discover::authenticate::authenticate;
use crate::discover::{Mode, enrolment};
use crate::resources::probe;
use crate::state::ClusterAccess;

const OF_THE_CLUSTER: [&str; 6] =
    ["api-addresses", "version-skew", "node-ip", "mtu", "node", "serving-certificate"];

pub struct Subject<'a> {
    pub config: &'a Config,
    pub facts: &'a Facts,
    pub ledger: &'a Ledger,
    pub http: &'a Http,
}

impl Subject<'_> {
    pub async fn checks(&self) -> Vec<Check> {
        let mut checks = vec![self.certificate()];
        let (access, overlay) = tokio::join!(self.admission(&mut checks), self.overlay());
        match access {
            Some(access) => checks.extend(self.of_the_cluster(&access).await),
            None => checks
                .extend(OF_THE_CLUSTER.map(|name| {
                    Check::skipped(name, "it needs identity and access-entry to pass")
                })),
        }
        checks.push(overlay);
        checks
    }

    fn certificate(&self) -> Check {
        let Provider::RolesAnywhere { settings, .. } = &self.config.provider else {
            return Check::skipped("certificate", "it is for Roles Anywhere");
        };
        let path = &settings.certificate_path;
        match (
            identity::inspect_certificate(settings),
            host::certificates::first_expiry(Path::new(path)),
        ) {
            (Some(finding), _) if finding.key != "nodeName" => {
                Check::new("certificate", Err(finding.problem))
            }
            (finding, until) => {
                let until = until.unwrap_or(Timestamp::MAX);
                let concern = health::expiring(path, until, Timestamp::now())
                    .or(finding.map(|one| one.problem));
                Check::advisory(
                    "certificate",
                    concern.map_or(Ok(format!("{path} is valid until {until}")), Err),
                )
            }
        }
    }

    async fn admission(&self, checks: &mut Vec<Check>) -> Option<ClusterAccess> {
        let Self { http, config, facts, ledger } = self;
        let proven = async {
            let identity = identity::establish_dry_run(
                http,
                config,
                facts,
                ledger.profile.as_ref(),
                Intent::Unstated,
            )?;
            let Some(identity) = identity else { return Ok(None) };
            if !identity.uses_iam() {
                let said = format!("the node's name is {}", identity.profile().node_name);
                return Ok(Some((identity, said)));
            }
            let caller =
                aws::sts::caller(http, &config.cluster.region, &identity.credentials().await?)
                    .await?;
            Result::<_>::Ok(Some((identity, format!("AWS knows this machine as {}", caller.arn))))
        };
        let (check, identity) = match proven.await {
            Ok(Some((identity, said))) => (Check::new("identity", Ok(said)), Some(identity)),
            Ok(None) => {
                (Check::skipped("identity", "the machine has not registered with SSM"), None)
            }
            Err(problem) => (Check::new("identity", Err(problem)), None),
        };
        checks.push(check);
        let Some(identity) = identity else {
            checks.push(Check::skipped("access-entry", "it needs identity to pass"));
            return None;
        };
        let Some(admitted) = authenticate(http, identity, config, Mode::DryRun).await.transpose()
        else {
            checks.push(Check::skipped(
                "access-entry",
                "the token is good, and the node has no certificate yet",
            ));
            return None;
        };
        let said = |one: &ClusterAccess| {
            format!("{} takes it for this node", one.cluster.connection.endpoint)
        };
        checks
            .push(Check::new("access-entry", admitted.as_ref().map(said).map_err(Problem::clone)));
        admitted.ok()
    }

    async fn of_the_cluster(&self, access: &ClusterAccess) -> Vec<Check> {
        let (cluster, node) = (&access.cluster, access.node());
        let address = node.and_then(|node| node.address);
        let skew = self.ledger.release.as_ref().map(|release| {
            let fits = checks::version_skew(release.version, cluster.version);
            fits.map(|()| {
                format!("kubelet {} fits the cluster's {}", release.version, cluster.version)
            })
        });
        let registered = self.ledger.has_joined().then(|| readiness(node));
        let is_signed = cluster.kubeadm.as_ref().is_none_or(|ways| ways.server_tls_bootstrap);
        let serving = address
            .filter(|_| is_signed)
            .map(|address| serving_certificate(&cluster.connection.ca, address));
        let outcomes = [
            Some(self.api_addresses(access).await),
            skew,
            self.node_ip(access, address),
            address.or(self.facts.default_address).and_then(mtu),
            registered,
            serving,
        ];
        let check = |(name, outcome): (_, Option<_>)| {
            outcome.map_or_else(
                || Check::skipped(name, "there is nothing to check yet"),
                |one| Check::new(name, one),
            )
        };
        OF_THE_CLUSTER.into_iter().zip(outcomes).map(check).collect()
    }

    /// Pods reach the API server at these, and not by its name.
    async fn api_addresses(&self, access: &ClusterAccess) -> Result<String> {
        let place =
            enrolment::recall(self.config.hubs.clone(), &access.identity.profile().node_name);
        if place.is_none() && !self.config.hubs.is_empty() {
            return Ok("pods will reach them through the overlay".into());
        }
        let reach = async |address: &SocketAddr| {
            let source = match (address.ip(), &place) {
                (IpAddr::V4(to), Some(place)) if place.tunnel.leads_to(to) => {
                    Some(place.tunnel.address)
                }
                _ => None,
            };
            net::dial_from(source, &address.to_string()).await.map(|_| address.to_string())
        };
        let addresses = access.api.server_addresses().await?;
        Ok(format!(
            "{} can be reached",
            try_join_all(addresses.iter().map(reach)).await?.join(", ")
        ))
    }

    fn node_ip(&self, access: &ClusterAccess, address: Option<IpAddr>) -> Option<Result<String>> {
        let connection =
            Some(&access.cluster.connection).filter(|one| !one.node_networks.is_empty())?;
        let inside =
            |address: &IpAddr| connection.node_networks.iter().any(|one| one.contains(address));
        let chosen = match address {
            Some(address) if inside(&address) => Ok(Some(address)),
            Some(address) => Err(Problem::new(
                format!(
                    "the node's address {address} is outside the cluster's remote node networks ({})",
                    connection
                        .node_networks
                        .iter()
                        .map(ToString::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                ),
                "EKS signs no serving certificate for it, so logs and exec fail",
                "Add its network with `aws eks update-cluster-config --remote-network-config`.",
            )),
            None if !self.config.hubs.is_empty() => return None,
            None => checks::node_address(self.facts, &self.config.kubelet, connection),
        };
        let shown =
            |one: Option<IpAddr>| one.map_or("its address".into(), |address| address.to_string());
        Some(chosen.map(|one| format!("{} is in the remote node networks", shown(one))))
    }

    async fn overlay(&self) -> Check {
        if self.config.hubs.is_empty() {
            return Check::skipped("overlay", "the node is on a routed network");
        }
        let outcome = async {
            if !self.ledger.has_joined() {
                try_join_all(
                    self.config
                        .hubs
                        .iter()
                        .map(|hub| overlay::hub_client::dial(hub, self.http.proxy())),
                )
                .await?;
                return Ok(Check::new("overlay", Ok("every hub can be reached".into())));
            }
            const FIX: &str = "Run `nodegraft repair`, and see `journalctl -u nodegraft-overlay`.";
            probe::running_overlay().await.ok_or_else(|| {
                Problem::new("the overlay is down", "its service does not answer", FIX)
            })?;
            let Netcheck { udp, hubs, advice, .. } =
                control::ask(paths::OVERLAY_SOCKET, &Request::Netcheck, FIX).await?;
            let away: Vec<String> = hubs
                .iter()
                .filter(|hub| !hub.connected)
                .map(|hub| hub.error.clone().unwrap_or(hub.address.clone()))
                .collect();
            let trouble = |what| {
                Problem::new(
                    what,
                    away.join("; "),
                    "Check that the hub runs, and that TCP to it is allowed.",
                )
            };
            Result::<_>::Ok(match away.len() {
                count if count == hubs.len() => {
                    Check::new("overlay", Err(trouble("no hub is connected")))
                }
                1.. => Check::advisory("overlay", Err(trouble("a hub is not connected"))),
                0 if udp => {
                    Check::new("overlay", Ok("every hub is connected, and UDP gets through".into()))
                }
                0 => Check::advisory(
                    "overlay",
                    Err(Problem::new("all traffic is relayed", "UDP gets no answer", advice)),
                ),
            })
        };
        outcome.await.unwrap_or_else(|problem| Check::new("overlay", Err(problem)))
    }
}

/// The ranges are nodeadm's: ordinary frames, or jumbo ones.
fn mtu(address: IpAddr) -> Option<Result<String>> {
    let (name, size) = match interfaces::mtu_at(address).transpose()? {
        Ok(interface) => interface,
        Err(problem) => return Some(Err(problem)),
    };
    Some(match size {
        size @ (68..=1500 | 8000..=9001) => Ok(format!("{name} has the MTU {size}")),
        size => Err(Problem::new(
            format!("{name} has the MTU {size}"),
            "the links to a VPC carry up to 1500 bytes, or jumbo frames of 8000 to 9001",
            format!("Set it to fit the link, as with `ip link set {name} mtu 1500`."),
        )),
    })
}

fn readiness(node: Option<&Node>) -> Result<String> {
    let (cause, fix) = match node.map(|node| &node.readiness) {
        Some(Readiness::Ready) => return Ok("the Node is Ready".into()),
        Some(Readiness::LacksNetwork) => {
            ("it has no working pod network", "Install a CNI, such as Cilium, or check its pods.")
        }
        Some(Readiness::NotReady(why)) => {
            (why.as_str(), "See `journalctl -u kubelet`, and run `nodegraft repair`.")
        }
        None => (
            "the cluster has no such Node",
            "Run `nodegraft repair`, which has kubelet register it.",
        ),
    };
    Err(Problem::new("the node is not Ready", cause, fix))
}

fn serving_certificate(ca: &str, address: IpAddr) -> Result<String> {
    const FIX: &str = "Look for this node's request in `kubectl get csr`. EKS approves it only for an address in the remote node networks.";
    let path = Path::new(paths::SERVING_CERTIFICATE);
    host::certificates::verify_server(path, ca, address, FIX)?;
    match host::certificates::first_expiry(path).unwrap_or(Timestamp::MAX) {
        until if until.duration_since(Timestamp::now()) < SignedDuration::from_mins(10) => {
            Err(Problem::new(
                "kubelet's certificate has not been renewed",
                format!("it expires at {until}"),
                FIX,
            ))
        }
        until => Ok(format!("it is the cluster's, and valid until {until}")),
    }
}
