//! The `overlay` block, by which a node names its hubs.

use super::reader::Field;
use super::yaml::Value;
use crate::diagnostic::FieldError;
use crate::paths::OVERLAY_PORT;

/// The ways through a NAT that a site's owner has to allow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traversal {
    pub port_mapping: bool,
    pub port_probing: bool,
}

pub struct OverlayBlock {
    /// With none, the node is on a routed network.
    pub hubs: Vec<String>,
    pub port: u16,
    pub traversal: Traversal,
}

pub fn read(overlay: &Field<'_>) -> OverlayBlock {
    const FIX: &str = "Name the hub, like hub.example.com:443.";
    if overlay.node().is_none() {
        return OverlayBlock {
            hubs: Vec::new(),
            port: OVERLAY_PORT,
            traversal: Traversal::default(),
        };
    }
    let overlay = overlay.section(&["hub", "port", "portMapping", "portProbing"]);
    let field = overlay.get("hub");
    let fields = match field.node().map(|node| &node.value) {
        Some(Value::List(items)) if !items.is_empty() => field.items(),
        _ => vec![field],
    };
    let hubs = fields.iter().filter_map(|field| field.required(FIX, hub_address)).collect();
    OverlayBlock {
        hubs,
        port: overlay.get("port").optional(port).unwrap_or(OVERLAY_PORT),
        traversal: Traversal {
            port_mapping: overlay.get("portMapping").boolean(),
            port_probing: overlay.get("portProbing").boolean(),
        },
    }
}

/// Returns `host:port`.
pub fn hub_address(text: &str) -> Result<String, FieldError> {
    if !text.contains(['/', '@', '?', '#', ' '])
        && let Ok(url) = url::Url::parse(&format!("https://{text}"))
        && let Some(host) = url.host_str()
        && let Some(port) = url.port_or_known_default()
    {
        return Ok(format!("{host}:{port}"));
    }
    Err(FieldError::new("is not a host and port", "Write it like hub.example.com:443."))
}

pub fn port(text: &str) -> Result<u16, FieldError> {
    let number = text.parse().ok().filter(|port| (1..u16::MAX).contains(port));
    number.ok_or_else(|| FieldError::new("is not a port", "Give a number from 1 to 65534."))
}
