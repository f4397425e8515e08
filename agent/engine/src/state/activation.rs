//! Keeps a spent SSM activation code off the disk. An activation is good for many machines, so its
//! code would let whoever reads it register more.

use std::path::Path;

use artifacts::files;
use identity::SpentActivations;
use model::config::{self, Config, Provider};
use model::ledger::{Ledger, Operation, Prior};
use model::resource::Id;
use model::{Digest, Result, Secret, paths};

use super::backups;
use super::ledger::LedgerStore;

fn cleaned(spent: &SpentActivations, text: &[u8]) -> Option<String> {
    config::without_spent_code(text, |id| spent.contains(id))
}

/// The configuration as it may be saved.
pub fn without_spent_code(config: &Config) -> Config {
    let cleaned = || {
        let text = cleaned(&SpentActivations::look_up()?, config.text.expose().as_bytes())?;
        config::read_saved(text.as_bytes(), config.flags.as_ref())
            .config?
            .with_group(config.group.as_ref())
            .config
    };
    match config.provider {
        Provider::Ssm(_) => cleaned().unwrap_or_else(|| config.clone()),
        _ => config.clone(),
    }
}

pub fn is_known_to_be_spent() -> bool {
    matches!(SpentActivations::look_up(), Some(SpentActivations::Known(_)))
}

/// Takes it out of what is saved already. The caller holds the converge lock. A failure is only
/// warned of, so that it holds up no repair.
pub async fn erase_spent_code(store: &LedgerStore) {
    let Some(spent) = SpentActivations::look_up() else { return };
    let outcomes = [
        erase_from_ledger(store, &spent).await,
        erase_from_file(store, &spent).await,
        erase_from_backups(store, &spent).await,
    ];
    for problem in outcomes.into_iter().filter_map(Result::err) {
        tracing::warn!("{}", problem.during("cannot erase the activation code").one_line());
    }
}

async fn erase_from_ledger(store: &LedgerStore, spent: &SpentActivations) -> Result<()> {
    let erase = |ledger: &mut Ledger| {
        let upgrade = match &mut ledger.operation {
            Some(Operation::Upgrading(upgrade)) => Some(upgrade),
            Some(Operation::Removing(removal)) => removal.displaced.as_mut(),
            None => None,
        };
        let sides =
            upgrade.into_iter().flat_map(|sides| [&mut sides.from.config, &mut sides.to.config]);
        for text in sides.chain(ledger.last_known_good.as_mut().map(|last| &mut last.config)) {
            if let Some(clean) = cleaned(spent, text.expose().as_bytes()) {
                *text = Secret::new(clean);
            }
        }
    };
    let mut erased = store.read(Ledger::clone);
    erase(&mut erased);
    if store.read(|ledger| *ledger == erased) { Ok(()) } else { store.update(erase).await }
}

/// A link leads to a file of its owner's, which stays as it is.
async fn erase_from_file(store: &LedgerStore, spent: &SpentActivations) -> Result<()> {
    let path = Path::new(paths::CONFIG);
    if path.is_symlink() || !path.is_file() {
        return Ok(());
    }
    let text = files::read(path)?.unwrap_or_default();
    let Some(clean) = cleaned(spent, &text) else { return Ok(()) };
    files::rewrite(path, clean.as_bytes())?;
    tracing::info!("removed the spent activation code from {}", paths::CONFIG);
    follow_digest(store, &Digest::of(&text), &Digest::of(&clean)).await
}

async fn erase_from_backups(store: &LedgerStore, spent: &SpentActivations) -> Result<()> {
    let path = Path::new(paths::CONFIG);
    for old in backups::digests_of(path)? {
        let text = files::read(&backups::path_of(&old))?.unwrap_or_default();
        let Some(clean) = cleaned(spent, &text) else { continue };
        let new = Digest::of(&clean);
        backups::keep_text(path, &new, clean.as_bytes())?;
        follow_digest(store, &old, &new).await?;
        files::remove(&backups::path_of(&old))?;
        backups::forget(path, &old)?;
    }
    Ok(())
}

/// The ledger knows both the file that it wrote and the one that it replaced by their digests.
async fn follow_digest(store: &LedgerStore, old: &Digest, new: &Digest) -> Result<()> {
    store
        .update(|ledger| {
            let Some(entry) = ledger.entries.get_mut(&Id::file(paths::CONFIG)) else { return };
            let original = match &mut entry.prior {
                Prior::File { digest, .. } => Some(digest),
                _ => None,
            };
            for digest in entry.digest.iter_mut().chain(original).filter(|digest| *digest == old) {
                *digest = new.clone();
            }
        })
        .await
}
