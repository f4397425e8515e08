//! The `metrics` block of a node and of a hub.

use std::net::{Ipv4Addr, SocketAddr};

use super::MetricsListen;
use super::reader::Field;
use crate::diagnostic::FieldError;

const NODE_PORT: u16 = 9641;
const HUB_PORT: u16 = 9642;

pub fn of_hub(field: &Field<'_>) -> Option<SocketAddr> {
    let listen = field.section(&["listen"]).get("listen");
    let stated = listen.optional(|text| address(text, "Write it like 127.0.0.1:9642, or off."));
    stated.unwrap_or(Some(on_loopback(HUB_PORT)))
}

pub fn of_node(field: &Field<'_>, has_overlay: bool) -> Option<MetricsListen> {
    let listen = field.section(&["listen"]).get("listen");
    let stated = listen.optional(|text| {
        let port = text.strip_prefix("overlay:").and_then(|port| port.parse().ok());
        let port = port.filter(|&port| port != 0).or((text == "overlay").then_some(NODE_PORT));
        let fix = "Write it like 127.0.0.1:9641, overlay, overlay:9641 or off.";
        match port {
            Some(port) => Ok(Some(MetricsListen::Overlay { port })),
            None => Ok(address(text, fix)?.map(MetricsListen::Address)),
        }
    });
    match stated {
        // One NodeGroup may have nodes of both kinds.
        Some(Some(MetricsListen::Overlay { port })) if !has_overlay => {
            let fix = "For Prometheus to reach them, give an address of the machine.";
            listen.warn(FieldError::new("keeps the metrics on loopback without the overlay", fix));
            Some(MetricsListen::Address(on_loopback(port)))
        }
        _ => stated.unwrap_or(Some(MetricsListen::Address(on_loopback(NODE_PORT)))),
    }
}

/// `None` for `off`.
fn address(text: &str, fix: &str) -> Result<Option<SocketAddr>, FieldError> {
    if text == "off" {
        return Ok(None);
    }
    let error = |_| FieldError::new(format!("{text:?} is not an IP address and port"), fix);
    text.parse().map(Some).map_err(error)
}

fn on_loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
