//! A change as the commands print it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub action: String,
    pub kind: String,
    pub name: String,
    pub reason: String,
    /// The unit that restarts because of this change, if it is running.
    pub restarts: Option<String>,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} ({})", self.action, self.kind, self.name, self.reason)
    }
}
