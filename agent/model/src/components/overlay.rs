//! The overlay's service.

use std::collections::BTreeMap;

use super::builders::{service, unit_file};
use super::component::Component;
use super::inputs::{Built, Inputs};
use super::pod_network;
use super::teardown::{Cleanup, Residue, Stage, Teardown};
use crate::checks;
use crate::config::Traversal;
use crate::paths::{self, KUBELET_UNIT, OVERLAY_PORT, OVERLAY_SOCKET_UNIT, OVERLAY_UNIT};
use crate::render::HEADER;
use crate::resource::{Hook, Id, Probe, Resource, Spec, Tunnel};

pub(super) const SERVICE: Component =
    Component { residue, state_files: &["overlay.json"], ..Component::node("overlay", tunnel) };

const SOCKETS: &str = include_str!("../../../../systemd/nodegraft-overlay.socket");

/// On the Node of a machine that is in the overlay, whichever pod network it has.
pub const ANNOTATION: &str = "nodegraft.io/overlay";

/// Whether a Node says that it is in the overlay. Release 0.1 sets only the label.
pub fn is_marked(
    labels: &BTreeMap<String, String>,
    annotations: &BTreeMap<String, String>,
) -> bool {
    annotations.contains_key(ANNOTATION) || labels.contains_key(pod_network::LABEL)
}

fn tunnel(inputs: &Inputs) -> Built {
    let Some(assignment) = inputs.overlay()? else { return Ok(Vec::new()) };
    let cluster = &inputs.cluster()?.connection;
    let tunnel =
        Tunnel { snat: inputs.class_fields().snat(), ..assignment.tunnel.clone().toward(cluster) };
    checks::gateway_routes_to_api(&tunnel.gateway_networks, cluster)?;
    let first = |resource: Resource| resource.before(Id::unit(OVERLAY_UNIT));
    let [socket, socket_at_boot] = service(OVERLAY_SOCKET_UNIT, true);
    let [running, at_boot] = service(OVERLAY_UNIT, true);
    let running = running.probed_by(Probe::OverlaySocket);
    let account = Resource::from(Spec::Account(paths::OVERLAY_ACCOUNT.into()));
    // Both recreate the pods that are outside the node's range, which must come up inside it.
    let new_range = || Id::file(pod_network::config_path());
    let enrolment = Resource::private_file(paths::OVERLAY_ENROLMENT, assignment.enrolment.clone())
        .needs(new_range())
        .before_change(Hook::RecreatePodsOutside(tunnel.pod_cidr));
    // A datagram on the socket starts the service, so all that the service needs comes first.
    let needs = [
        account.id(),
        enrolment.id(),
        Id::packages(),
        Id::file(paths::AGENT),
        Id::file(paths::PROFILE),
        Id::file(paths::unit_file(OVERLAY_UNIT)),
    ];
    let mut resources = vec![
        account,
        enrolment.restarts(OVERLAY_UNIT),
        unit_file(OVERLAY_SOCKET_UNIT, SOCKETS),
        unit_file(OVERLAY_UNIT, include_str!("../../../../systemd/nodegraft-overlay.service")),
        first(needs.into_iter().fold(socket, Resource::needs)),
        running.before(Id::unit(KUBELET_UNIT)),
        Resource::from(Spec::Tunnel(tunnel)).needs(Id::unit(OVERLAY_UNIT)).needs(new_range()),
        socket_at_boot,
        at_boot,
    ];
    resources.extend(other_port(inputs.config()?.port));
    resources.extend(traversal_settings(inputs.config()?.traversal));
    Ok(resources)
}

/// In the environment, since an older binary that is put back would not start with a flag it lacks.
fn traversal_settings(traversal: Traversal) -> Option<Resource> {
    let lines = [
        traversal.port_mapping.then_some("Environment=NODEGRAFT_PORT_MAPPING=true\n"),
        traversal.port_probing.then_some("Environment=NODEGRAFT_PORT_PROBING=true\n"),
    ];
    let lines = String::from_iter(lines.into_iter().flatten());
    let path = format!("{}.d/10-traversal.conf", paths::unit_file(OVERLAY_UNIT));
    let text = format!("{HEADER}[Service]\n{lines}");
    (!lines.is_empty()).then(|| Resource::file(path, text).restarts(OVERLAY_UNIT))
}

/// A drop-in, since the unit may be a package's. Its first line clears every kind of socket.
fn other_port(port: u16) -> Option<Resource> {
    let listens = SOCKETS.lines().filter(|line| line.starts_with("Listen"));
    let moved = |line: &str| line.replace(&OVERLAY_PORT.to_string(), &port.to_string()) + "\n";
    let text =
        format!("{HEADER}[Socket]\nListenDatagram=\n{}", String::from_iter(listens.map(moved)));
    let path = format!("{}.d/10-port.conf", paths::unit_file(OVERLAY_SOCKET_UNIT));
    (port != OVERLAY_PORT).then(|| Resource::file(path, text).restarts(OVERLAY_SOCKET_UNIT))
}

/// The socket goes first, since it would start the service again.
fn residue(_: &Teardown) -> Vec<Residue> {
    Stage::Disconnected.removes([
        Cleanup::Unit(OVERLAY_SOCKET_UNIT),
        Cleanup::Unit(OVERLAY_UNIT),
        Cleanup::File(paths::OVERLAY_SOCKET.into()),
        Cleanup::EmptyDirectory(paths::unit_file("sockets.target.wants").into()),
        Cleanup::Tunnel,
        Cleanup::Tree(paths::OVERLAY_DIR.into()),
    ])
}
