//! Which SSM activations this machine has registered with.

use crate::ssm::Registration;
use crate::ssm_agent::{self, Record};

pub enum SpentActivations {
    Known(Vec<String>),
    /// Another tool has registered the SSM agent, and left no record of its activation.
    Any,
}

impl SpentActivations {
    /// `None` on a machine that has not registered.
    pub fn look_up() -> Option<Self> {
        let mut ids: Vec<_> = Registration::all().map(|own| own.activation_id).collect();
        let agent = ssm_agent::registered();
        let record = agent.as_deref().and_then(Record::of);
        ids.extend(record.map(|record| record.activation_id).filter(|id| !id.is_empty()));
        if ids.is_empty() { agent.map(|_| Self::Any) } else { Some(Self::Known(ids)) }
    }

    pub fn contains(&self, activation_id: &str) -> bool {
        match self {
            Self::Known(ids) => ids.iter().any(|id| id == activation_id),
            Self::Any => true,
        }
    }
}
