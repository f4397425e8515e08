//! `overlay status`, `ping` and `netcheck`, and the two steps of the overlay's unit.

use std::collections::BTreeMap;
use std::path::Path;

use model::config::Traversal;
use model::resource::Tunnel;
use model::{Problem, Result, paths};
use overlay::control::{self, HubStatus, Netcheck, PeerStatus, Request, Status};
use overlay::enrolment::{self, Enrolment};
use serde::de::DeserializeOwned;

use crate::cli::OverlayCommand;
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, path_label, row};

pub async fn run(command: OverlayCommand) -> Result<(), Failure> {
    Ok(match command {
        OverlayCommand::Status(printing) => {
            output::report(&ask::<Status>(Request::Status).await?, printing.output_format)
        }
        OverlayCommand::Ping { peer, printing } => output::report(
            &ask::<PeerStatus>(Request::Ping { peer }).await?,
            printing.output_format,
        ),
        OverlayCommand::Netcheck(printing) => {
            output::report(&ask::<Netcheck>(Request::Netcheck).await?, printing.output_format)
        }
        OverlayCommand::Prepare => prepare().await,
        OverlayCommand::Run { port_mapping, port_probing } => {
            let traversal = Traversal { port_mapping, port_probing };
            overlay::service::run(traversal, crate::daemon::announce_ready).await
        }
    }?)
}

async fn ask<T: DeserializeOwned>(request: Request) -> Result<T> {
    host::accounts::require_root("overlay")?;
    let absent = "Set spec.overlay.hub and run `nodegraft init`, or check `systemctl status nodegraft-overlay`.";
    control::ask(paths::OVERLAY_SOCKET, &request, absent).await
}

async fn prepare() -> Result<()> {
    // A clone must not come up with its original's keys.
    identity::Identity::saved()?;
    let saved = artifacts::store::load::<Enrolment>(
        Path::new(paths::OVERLAY_ENROLMENT),
        enrolment::FORMAT,
    )?;
    let enrolment = saved.ok_or_else(|| {
        Problem::new(
            "cannot prepare the overlay",
            "this node has not enrolled",
            "Run `nodegraft init`.",
        )
    })?;
    // Without the ledger the tunnel still comes up.
    let cluster = engine::state::StateDir::system().connection();
    let snat = firewall::settings::saved().unwrap_or_default().snat;
    let tunnel = Tunnel { snat, ..enrolment.tunnel() };
    host::tunnel::prepare_node(&cluster.iter().fold(tunnel, Tunnel::toward)).await
}

fn hub_lines(hubs: &[HubStatus]) -> impl Iterator<Item = String> {
    hubs.iter().map(|hub| {
        let state =
            if hub.connected { "connected" } else { hub.error.as_deref().unwrap_or("connecting") };
        format!("Hub {}{}: {state}", hub.address, if hub.learnt { " (learnt)" } else { "" })
    })
}

pub fn dropped_line(dropped: &BTreeMap<String, u64>) -> String {
    let counts = dropped
        .iter()
        .filter(|(_, count)| **count > 0)
        .map(|(reason, count)| format!("{count} {reason}"));
    let counts = counts.collect::<Vec<_>>().join(", ");
    format!("Dropped: {}", if counts.is_empty() { "nothing" } else { &counts })
}

fn latency(peer: &PeerStatus) -> String {
    or_dash(peer.latency_ms.map(|milliseconds| format!("{milliseconds:.1} ms")))
}

impl Report for Status {
    fn lines(&self) -> Vec<String> {
        let own = format!("This node is {}, with the MTU {}.", self.address, self.mtu);
        let unused =
            |hub| format!("Hub {hub}: unused, since every hub is connected at another address");
        [own]
            .into_iter()
            .chain(hub_lines(&self.hubs))
            .chain(self.unused_hubs.iter().map(unused))
            .chain(self.gateway.iter().map(|name| format!("Gateway: {name}")))
            .chain([dropped_line(&self.dropped), String::new()])
            .collect()
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let peers = self.peers.iter().map(|peer| {
            row([
                &peer.name,
                &peer.address,
                &path_label(&peer.path, peer.relay_protocol.as_deref()),
                &or_dash(peer.endpoint),
                &peer.mtu,
                &latency(peer),
                &peer.reason,
            ])
        });
        [row([&"PEER", &"ADDRESS", &"PATH", &"ENDPOINT", &"MTU", &"LATENCY", &"WHY"])]
            .into_iter()
            .chain(peers)
            .collect()
    }
}

impl Report for PeerStatus {
    fn lines(&self) -> Vec<String> {
        let relay = path_label(&"the hub's relay", self.relay_protocol.as_deref());
        let path =
            self.endpoint.map_or(relay, |endpoint| format!("the {} path to {endpoint}", self.path));
        vec![format!(
            "{} ({}) answers in {} by {path}: {}.",
            self.name,
            self.address,
            latency(self),
            self.reason
        )]
    }
}

impl Report for Netcheck {
    fn lines(&self) -> Vec<String> {
        let facts = [
            format!("UDP to the hub: {}", if self.udp { "works" } else { "no answer" }),
            format!("Public address: {}", or_dash(self.public_address)),
            format!("NAT: {}", format!("{:?}", self.nat).to_lowercase()),
            format!("Port mapping: {}", self.port_mapping),
            format!("IPv6: {}", if self.ipv6 { "has an address" } else { "no address" }),
        ];
        hub_lines(&self.hubs).chain(facts).chain([self.advice.clone()]).collect()
    }
}
