//! Keeps the ledger on disk, in two copies.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use artifacts::store::{self, Stored};
use artifacts::{blocking, files};
use model::ledger::{Ledger, StoredLedger};
use model::{ErrorKind, Problem, Result, paths};

use super::dir::StateDir;

const PREVIOUS: &str = "ledger.previous.json";

pub struct LedgerStore {
    directory: PathBuf,
    /// The one that the ledger was found in.
    format: u32,
    ledger: Mutex<Ledger>,
    /// The generation that both copies hold.
    saved: tokio::sync::Mutex<Option<u64>>,
}

fn copies(directory: &Path) -> [PathBuf; 2] {
    ["ledger.json", "ledger.copy.json"].map(|name| directory.join(name))
}

pub fn not_joined() -> Problem {
    Problem::new(
        "this machine is not a node yet",
        "it has not joined a cluster, or its join has not finished",
        "Run `nodegraft init -c SOURCE`.",
    )
    .with_kind(ErrorKind::NotJoined)
}

impl StateDir {
    pub fn open_ledger(&self) -> Result<Arc<LedgerStore>> {
        LedgerStore::open(&self.path(paths::STATE_DIR)).map(Arc::new)
    }

    /// The ledger as it stands, with no lock.
    pub fn ledger(&self) -> Result<Ledger> {
        Ok(self.open_ledger()?.read(Ledger::clone))
    }

    /// A new binary may write a ledger that the old one cannot read after a rollback.
    pub fn keep_previous_ledger(&self) -> Result<()> {
        write(&self.path(paths::STATE_DIR).join(PREVIOUS), &self.open_ledger()?.to_stored())
    }

    /// The caller holds the converge lock.
    pub(super) fn restore_previous_ledger_if_needed(&self) -> Result<()> {
        let directory = self.path(paths::STATE_DIR);
        let Some(kept) = previous(&directory)? else { return Ok(()) };
        if self.ledger().is_ok_and(|now| now.generation >= kept.ledger.generation) {
            return Ok(());
        }
        copies(&directory).iter().try_for_each(|path| write(path, &kept))
    }

    pub fn discard_previous_ledger(&self) -> Result<()> {
        files::remove(&self.path(paths::STATE_DIR).join(PREVIOUS))
    }
}

impl LedgerStore {
    /// Takes the newer of the copies that can be read. With none, nothing counts as ours, and so
    /// nothing is removed; but one that is whole is never given up. Opening writes nothing.
    pub fn open(directory: &Path) -> Result<Self> {
        let mut found = Vec::<StoredLedger>::new();
        let mut unreadable = None;
        for path in copies(directory) {
            match store::inspect(&path, StoredLedger::FORMAT)? {
                Stored::Found(stored) => found.push(stored),
                Stored::Damaged(_) => {
                    tracing::debug!("ignoring {}, which is damaged", path.display())
                }
                Stored::UnknownSchema(problem) => unreadable = unreadable.or(Some(problem)),
                Stored::Missing => {}
            }
        }
        let saved = match &found[..] {
            [first, second] if first == second => Some(first.ledger.generation),
            _ => None,
        };
        let newest = found.into_iter().max_by_key(|stored| stored.ledger.generation);
        let StoredLedger { format, ledger } = match (newest, unreadable) {
            (Some(stored), _) => stored,
            (None, Some(problem)) => return Err(problem),
            (None, None) => {
                StoredLedger { format: StoredLedger::FORMAT, ledger: Ledger::default() }
            }
        };
        let directory = directory.to_owned();
        Ok(Self { directory, format, ledger: ledger.into(), saved: saved.into() })
    }

    fn to_stored(&self) -> StoredLedger {
        StoredLedger::replacing(self.format, self.read(Ledger::clone))
    }

    fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        look(&self.lock())
    }

    /// Returns once the change is on disk. Changes made at the same time share one write, and one
    /// that changes nothing writes nothing.
    pub async fn update(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let needed = {
            let mut ledger = self.lock();
            let before = ledger.clone();
            change(&mut ledger);
            ledger.generation += u64::from(*ledger != before);
            ledger.generation
        };
        let mut saved = self.saved.lock().await;
        if *saved >= Some(needed) {
            return Ok(());
        }
        let has_copy = || copies(&self.directory).iter().any(|path| path.exists());
        if saved.is_none() && needed > 1 && has_copy() {
            tracing::warn!("a copy of the ledger is damaged or behind; writing both again");
        }
        let stored = self.to_stored();
        let generation = stored.ledger.generation;
        let directory = self.directory.clone();
        blocking(move || save(&directory, &stored)).await?;
        *saved = Some(generation);
        Ok(())
    }
}

fn save(directory: &Path, stored: &StoredLedger) -> Result<()> {
    files::make_directory(directory, 0o700)?;
    update_previous(directory, stored)?;
    copies(directory).iter().try_for_each(|path| write(path, stored))
}

/// The rollback of `upgrade --agent` falls back on the previous ledger if the old binary cannot read
/// the present one. It must not forget what has been changed on the machine meanwhile.
fn update_previous(directory: &Path, present: &StoredLedger) -> Result<()> {
    let Ok(Some(mut kept)) = previous(directory) else { return Ok(()) };
    // A ledger that was lost and begun again knows less than the previous one.
    if kept.format >= present.format || kept.ledger.generation > present.ledger.generation {
        return Ok(());
    }
    kept.ledger.entries.clone_from(&present.ledger.entries);
    kept.ledger.restarts_owed.clone_from(&present.ledger.restarts_owed);
    write(&directory.join(PREVIOUS), &kept)
}

fn previous(directory: &Path) -> Result<Option<StoredLedger>> {
    store::load(&directory.join(PREVIOUS), StoredLedger::FORMAT)
}

fn write(path: &Path, stored: &StoredLedger) -> Result<()> {
    store::overwrite(path, stored.format, stored)
}
