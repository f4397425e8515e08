//! Keeps the ledger on disk, in two copies.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use artifacts::store::{self, Stored};
use artifacts::{blocking, files};
use model::ledger::Ledger;
use model::{ErrorKind, Problem, Result, paths};

use super::dir::StateDir;

const PREVIOUS: &str = "/var/lib/nodegraft/ledger.previous.json";

pub struct LedgerStore {
    directory: PathBuf,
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
        let ledger = self.ledger()?;
        store::overwrite(&self.path(PREVIOUS), ledger.format(), &ledger)
    }

    /// The caller holds the converge lock.
    pub(super) fn restore_previous_ledger_if_needed(&self) -> Result<()> {
        let Some(kept) = store::load::<Ledger>(&self.path(PREVIOUS), Ledger::FORMAT)? else {
            return Ok(());
        };
        if self.ledger().is_ok_and(|now| now.generation >= kept.generation) {
            return Ok(());
        }
        let copies = copies(&self.path(paths::STATE_DIR));
        copies.iter().try_for_each(|path| store::overwrite(path, kept.format(), &kept))
    }

    pub fn discard_previous_ledger(&self) -> Result<()> {
        files::remove(&self.path(PREVIOUS))
    }
}

impl LedgerStore {
    /// Takes the newer of the copies that can be read. With none, nothing counts as ours, and so
    /// nothing is removed; but one that is whole is never given up. Opening writes nothing.
    pub fn open(directory: &Path) -> Result<Self> {
        let (mut found, mut strange) = (Vec::<Ledger>::new(), None);
        for path in copies(directory) {
            match store::inspect(&path, Ledger::FORMAT)? {
                Stored::Found(ledger) => found.push(ledger),
                Stored::Damaged(_) => {
                    tracing::debug!("ignoring {}, which is damaged", path.display())
                }
                Stored::UnknownSchema(problem) => strange = strange.or(Some(problem)),
                Stored::Missing => {}
            }
        }
        strange.filter(|_| found.is_empty()).map_or(Ok(()), Err)?;
        let saved = matches!(&found[..], [one, other] if one == other).then(|| found[0].generation);
        let ledger = found.into_iter().max_by_key(|ledger| ledger.generation).unwrap_or_default();
        Ok(Self { directory: directory.to_owned(), ledger: ledger.into(), saved: saved.into() })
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
        if saved.is_none() && needed > 1 && copies(&self.directory).iter().any(|one| one.exists()) {
            tracing::warn!("a copy of the ledger is damaged or behind; writing both again");
        }
        let (ledger, directory) = (self.read(Ledger::clone), self.directory.clone());
        let write = move || {
            files::make_directory(&directory, 0o700)?;
            copies(&directory)
                .iter()
                .try_for_each(|path| store::overwrite(path, ledger.format(), &ledger))?;
            Result::<u64>::Ok(ledger.generation)
        };
        *saved = Some(blocking(write).await?);
        Ok(())
    }
}
