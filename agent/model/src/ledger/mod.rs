//! The record of what nodegraft owns on a machine. It never stands in for observing.

mod entry;
mod format1;
mod record;
mod stored;

pub use self::entry::{Applied, Entry, Prior};
pub use self::record::{Goal, LastKnownGood, Ledger, Operation, OwnCordon};
pub use self::stored::StoredLedger;
