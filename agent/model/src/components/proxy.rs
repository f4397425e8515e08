//! Gives the proxy to each of the node's services.

use super::component::Component;
use super::inputs::{Built, Inputs};
use crate::Secret;
use crate::paths::{self, AGENT_UNIT, CONTAINERD_UNIT, KUBELET_UNIT, OVERLAY_UNIT};
use crate::proxy::{DECODED_CA, Proxy};
use crate::render::{self, HEADER, systemd::variable_line};
use crate::resource::{Id, Resource};

pub const SETTINGS: Component =
    Component { state_files: &["proxy.json"], ..Component::node("proxy", settings) };

fn settings(inputs: &Inputs) -> Built {
    let Some(stated) = &inputs.config()?.proxy else { return Ok(Vec::new()) };
    let overlay_cidrs = inputs.overlay()?.map_or(&[][..], |overlay| &overlay.tunnel.cidrs);
    let proxy = stated.bypassing(&inputs.cluster()?.connection, overlay_cidrs);
    let mut own = serde_json::json!(proxy);
    own["format"] = Proxy::FORMAT.into();
    let own = Resource::private_file(paths::PROXY, Secret::new(render::json(&own)));
    // kubelet runs `nodegraft token`.
    let mut resources = vec![own.restarts(AGENT_UNIT).before(Id::unit(KUBELET_UNIT))];

    let lines =
        proxy.variables().into_iter().map(|(name, value)| variable_line(&name, value.expose()));
    let variables: String = lines.collect();
    let mut ca_file = proxy.ca_file;
    if let Some(text) = &inputs.facts.decoded_proxy_ca {
        resources.push(Resource::file(DECODED_CA, text).restarts(CONTAINERD_UNIT));
        ca_file = Some(DECODED_CA.into());
    }
    // Go takes this file beside the system's directories of CAs, and not instead of them.
    let trust = ca_file.map(|path| variable_line("SSL_CERT_FILE", &path)).unwrap_or_default();
    resources.extend(environment(CONTAINERD_UNIT, &(variables.clone() + &trust)));
    resources.extend(environment(KUBELET_UNIT, &variables));
    if inputs.overlay()?.is_some() {
        resources.extend(environment(OVERLAY_UNIT, &variables));
    }
    Ok(resources)
}

/// In a file of its own, because anyone can read a unit's `Environment`.
fn environment(unit: &'static str, lines: &str) -> Vec<Resource> {
    if lines.is_empty() {
        return Vec::new();
    }
    let path = format!("/etc/nodegraft/proxy/{unit}.env");
    let drop_in = Resource::file(
        paths::unit_file(&format!("{unit}.d/10-nodegraft-proxy.conf")),
        format!("{HEADER}[Service]\nEnvironmentFile=-{path}\n"),
    );
    let file = Resource::private_file(path, Secret::new(format!("{HEADER}{lines}")));
    vec![file.restarts(unit), drop_in.restarts(unit)]
}
