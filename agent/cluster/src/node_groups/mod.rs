//! The custom resource `NodeGroup`.

mod api;
mod status;
mod types;

pub use self::api::{any_exists, explain, write_status};
pub use self::status::{
    Counts, HeldNode, NodeFailure, NodeGroupStatus, PROGRESSING, READY, Retry, RetryReason,
    STALLED, TurnRecord,
};
pub use self::types::{
    AgentSpec, Budget, Disruption, DrainSpec, NodeGroup, NodeGroupSpec, NodeSelector,
};
