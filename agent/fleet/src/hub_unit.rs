//! The hub's unit, and where a hub outside EKS has its credentials.

pub const UNIT: &str = "nodegraft-hub.service";
pub const UNIT_TEXT: &str = include_str!("../../../systemd/nodegraft-hub.service");
pub const KUBECONFIG: &str = "/etc/nodegraft/hub.kubeconfig";
