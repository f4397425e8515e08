//! The ledger as it is on the disk, in either format.

use serde::{Deserialize, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};

use super::format1;
use super::record::Ledger;
use crate::resource::Kind;
use crate::runtime::fragments;

/// Reading takes the format from the document. Writing leaves it to the store to add the number.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct StoredLedger {
    pub format: u32,
    pub ledger: Ledger,
}

impl StoredLedger {
    /// The highest format that can be read, and that of a new ledger.
    pub const FORMAT: u32 = 2;

    /// What replaces a ledger that was found in `format`.
    ///
    /// One of format 1 stays in it for as long as it fits. Release 0.1 reads no other, and takes over
    /// again when `upgrade --agent` is rolled back or the package is downgraded.
    pub fn replacing(format: u32, ledger: Ledger) -> Self {
        let format = if format == 1 && fits_format_1(&ledger) { 1 } else { Self::FORMAT };
        Self { format, ledger }
    }
}

/// A reader of format 1 would overlook saved flags and a group's settings, apply inherited containerd settings unfiltered, and
/// fail at a kind or a phase that it does not know.
fn fits_format_1(ledger: &Ledger) -> bool {
    let has_group_or_reboot =
        ledger.last_known_good.as_ref().is_some_and(|last| last.group.is_some())
            || ledger.upgrade().is_some_and(|upgrade| upgrade.reboot || upgrade.is_groups_turn());
    if has_group_or_reboot || ledger.entries.keys().any(|id| id.kind == Kind::FirewallRule) {
        return false;
    }
    let current =
        ledger.last_known_good.iter().map(|last| (&last.flags, &last.containerd_fragments));
    let next =
        ledger.upgrade().map(|upgrade| (&upgrade.to.flags, &upgrade.to.containerd_fragments));
    current.chain(next).all(|(flags, files)| {
        flags.is_none() && !files.iter().any(|(path, _)| fragments::is_inherited(path))
    })
}

impl TryFrom<Map<String, Value>> for StoredLedger {
    type Error = serde_json::Error;

    fn try_from(mut document: Map<String, Value>) -> serde_json::Result<Self> {
        let format = serde_json::from_value(document.remove("format").unwrap_or_default())?;
        if format == 1
            && let Some(entries) = document.get_mut("entries")
        {
            let typed = format1::decode(serde_json::from_value(entries.take())?);
            *entries =
                serde_json::to_value(typed.map_err(<serde_json::Error as de::Error>::custom)?)?;
        }
        Ok(Self { format, ledger: serde_json::from_value(document.into())? })
    }
}

impl Serialize for StoredLedger {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.format != 1 {
            return self.ledger.serialize(serializer);
        }
        let in_format_1 = || {
            let mut document = serde_json::to_value(&self.ledger)?;
            document["entries"] = serde_json::to_value(format1::encode(&self.ledger.entries))?;
            serde_json::Result::Ok(document)
        };
        in_format_1().map_err(<S::Error as ser::Error>::custom)?.serialize(serializer)
    }
}
