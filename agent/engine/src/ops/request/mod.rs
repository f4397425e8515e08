//! What the cluster asks for through an annotation of the Node: a command's upgrade or reboot, or the
//! node's turn in its NodeGroup.

mod answer;
mod command;
mod steps;
mod turn;

pub(super) use self::answer::{answer, is_open};
pub use self::steps::RequestSteps;
pub use self::turn::upgrade_agent;
