//! The hubs' backup of the `OverlayPeer` records.

mod config_map;
mod restored;
mod snapshot;

pub use self::config_map::BackupConfigMap;
pub use self::restored::{
    RESTORED_FROM, exclusion_by, is_provisional, last_restore, restored_from,
};
pub use self::snapshot::{Backup, BackupEntry, DELETION_WINDOW, Quarantined};
