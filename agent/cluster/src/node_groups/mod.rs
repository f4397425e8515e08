//! The custom resource `NodeGroup`.

mod types;

pub use self::types::{
    AgentSpec, Budget, Disruption, DrainSpec, NodeGroup, NodeGroupSpec, NodeGroupStatus, TurnRecord,
};
