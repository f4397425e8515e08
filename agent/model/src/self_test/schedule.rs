//! When a repair repeats each part of the self-test.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    CLUSTER_DNS, CONTAINER, POD_CLUSTER_DNS, POD_DEFAULT_DNS, POD_NETWORK, POD_SERVICES,
    RESOLV_CONF, SERVICES,
};
use crate::Digest;

/// A burst of reconciles repeats nothing.
const SOONEST: SignedDuration = SignedDuration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Container,
    /// Calls from the machine's own network.
    Host,
    /// Calls from a port on the built-in pod network.
    Pod,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Container, Self::Host, Self::Pod];

    pub fn checks(self) -> &'static [&'static str] {
        match self {
            Self::Container => &[CONTAINER],
            Self::Host => &[RESOLV_CONF, SERVICES, CLUSTER_DNS],
            Self::Pod => &[POD_NETWORK, POD_SERVICES, POD_CLUSTER_DNS, POD_DEFAULT_DNS],
        }
    }

    /// A container writes to the disk, and a port on the bridge to the kernel's log.
    fn interval(self) -> SignedDuration {
        match self {
            Self::Container => SignedDuration::from_hours(1),
            Self::Host => SignedDuration::from_secs(55),
            Self::Pod => SignedDuration::from_mins(10),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub at: Timestamp,
    /// Of what the part depends on, such as the owner's firewall rules.
    pub circumstances: Digest,
    /// Nothing has failed, or had to be put off.
    pub is_settled: bool,
}

/// The latest run of each part. One that was cut off is not listed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    pub runs: BTreeMap<Part, Run>,
}

impl Schedule {
    pub fn is_due(&self, part: Part, circumstances: &Digest, now: Timestamp) -> bool {
        let Some(run) = self.runs.get(&part) else { return true };
        let holds = run.is_settled && run.circumstances == *circumstances;
        // The clock may have been set back.
        now.duration_since(run.at).abs() >= if holds { part.interval() } else { SOONEST }
    }
}
