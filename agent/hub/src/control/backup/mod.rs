//! Keeps a backup of the records, and restores them when the cluster has lost them.

mod restore;
mod restore_plan;
mod sync;
mod writer;

pub use self::restore_plan::RestorePlan;
pub use self::sync::RECORDS_FILE;
pub(super) use self::sync::RecordSync;
pub(super) use self::writer::BackupWriter;
