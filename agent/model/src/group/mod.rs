//! What a NodeGroup wants of its nodes, and what a node says that it has. The controller and the node
//! compare the two with the same code.

mod goal;
mod node_state;

pub use self::goal::{Agent, AgentBinary, GroupGoal, Needs, RebootPolicy};
pub use self::node_state::{NODE_STATE, NodeState};

/// On a Node or a Pod, it holds back a group's rollout.
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
