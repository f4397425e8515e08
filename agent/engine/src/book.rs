//! Keeps the ledger on disk, in two copies.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use host::lock::Lock;
use host::store::{self, Stored};
use host::{blocking, files};
use model::ledger::Ledger;
use model::{Result, paths};

pub struct Book {
    directory: PathBuf,
    ledger: Mutex<Ledger>,
    /// The generation that both copies hold.
    saved: tokio::sync::Mutex<Option<u64>>,
}

fn copies(directory: &Path) -> [PathBuf; 2] {
    ["ledger.json", "ledger.copy.json"].map(|name| directory.join(name))
}

/// The ledger as it stands, with no lock.
pub fn peek() -> Result<Ledger> {
    Ok(Book::on_this_machine()?.read(Ledger::clone))
}

/// Changes the ledger between passes.
pub async fn amend(change: impl FnOnce(&mut Ledger)) -> Result<()> {
    let _lock = Lock::acquire(Path::new(paths::CONVERGE_LOCK), "nodegraft", |_| {}).await?;
    Book::on_this_machine()?.update(change).await
}

/// What a rollback of `upgrade --agent` needs if the new program has written a ledger that the old
/// one cannot read.
pub mod before_upgrade {
    use super::*;

    const COPY: &str = "/var/lib/nodegraft/ledger.previous.json";

    pub fn keep() -> Result<()> {
        let ledger = peek()?;
        store::overwrite(Path::new(COPY), ledger.format(), &ledger)
    }

    /// The caller holds the converge lock.
    pub fn restore_if_needed() -> Result<()> {
        let kept: Option<Ledger> = store::load(Path::new(COPY), Ledger::FORMAT)?;
        let is_lost = |kept: &Ledger| !peek().is_ok_and(|now| now.generation >= kept.generation);
        let Some(kept) = kept.filter(is_lost) else { return Ok(()) };
        let copies = copies(Path::new(paths::STATE_DIR));
        copies.iter().try_for_each(|path| store::overwrite(path, kept.format(), &kept))
    }

    pub fn discard() -> Result<()> {
        files::remove(Path::new(COPY))
    }
}

impl Book {
    pub fn on_this_machine() -> Result<Self> {
        Self::open(Path::new(paths::STATE_DIR))
    }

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
