//! The verbs' steps on a real machine.

mod adoption;
mod assessment;
mod diagnose;
mod disk_copy;
mod health_gate;
mod join;
mod node_state;
mod platform;
mod removal;
mod repair;
mod request;
mod self_update;
mod support_bundle;
mod uninstall;
mod upgrade;

pub use self::diagnose::{Diagnosis, diagnose};
pub use self::join::{JoinedNode, Verified};
pub use self::node_state::of as node_state;
pub use self::platform::Linux;
pub use self::support_bundle::support_bundle;
pub use crate::discover::nodeadm::{adoption_is_due, check_is_adopted};
