//! The network adapters of the machine that has saved the pods. Without the cluster, nothing else
//! could tell a copy of the disk, in a machine with no firmware UUID, that it is not the node.

use std::collections::BTreeSet;
use std::path::Path;

use artifacts::store;
use host::interfaces;
use model::{Problem, Result};
use serde::{Deserialize, Serialize};

const PATH: &str = "/var/lib/nodegraft-autonomy/adapters.json";
const FORMAT: u32 = 1;

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Adapters {
    addresses: BTreeSet<String>,
}

/// The cluster has just taken this machine for the node.
pub fn record() -> Result<()> {
    let own = Adapters { addresses: interfaces::hardware_addresses()? };
    if store::load(Path::new(PATH), FORMAT).unwrap_or_default().as_ref() == Some(&own) {
        return Ok(());
    }
    store::overwrite(Path::new(PATH), FORMAT, &own)
}

pub fn check_is_same_machine() -> Result<()> {
    let recorded: Option<Adapters> = store::load(Path::new(PATH), FORMAT)?;
    if recorded.is_none_or(|recorded| recorded.may_be(&interfaces::mac_addresses())) {
        return Ok(());
    }
    Err(Problem::new(
        "this machine may be a copy of the node",
        "it has none of the network adapters that the node last had",
        "They start once the API server answers.",
    ))
}

impl Adapters {
    fn may_be(&self, present: &BTreeSet<String>) -> bool {
        self.addresses.is_empty() || !self.addresses.is_disjoint(present)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_adapter_in_common_is_enough_and_a_machine_with_no_lasting_address_is_not_refused() {
        let set = |text: &str| BTreeSet::from_iter(text.split_whitespace().map(String::from));
        let may_be =
            |recorded, present| Adapters { addresses: set(recorded) }.may_be(&set(present));
        assert!(may_be("a b", "b c"));
        assert!(!may_be("a b", "c"));
        assert!(may_be("", "c"));
    }

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<Adapters>("1/autonomy-adapters.json");
    }
}
