//! The configuration that is saved on this machine, with the flags beside it.

use std::path::Path;

use host::{files, store};
use model::config::{self, Config, Overrides, Saved};
use model::ledger::Ledger;
use model::{ErrorKind, Problem, Result, Secret, paths};

use crate::book;

pub fn parse(bytes: &[u8], flags: Option<&Overrides>) -> Result<Config> {
    let reading = config::read_saved(bytes, flags);
    reading.config.ok_or_else(|| {
        let mistakes: Vec<_> = reading.mistakes.iter().take(3).map(ToString::to_string).collect();
        Problem::new(
            format!("{} is invalid", paths::CONFIG),
            mistakes.join("\n").trim_end_matches('.'),
            "Correct it. `nodegraft config check` lists every mistake.",
        )
        .with_kind(ErrorKind::InvalidConfig)
    })
}

/// `None` also for a damaged file, which repair writes again from the ledger.
pub fn flags_file() -> Option<Overrides> {
    store::load(Path::new(Overrides::PATH), Overrides::FORMAT).ok()?
}

fn flags() -> Option<Overrides> {
    flags_file().or_else(|| book::peek().ok()?.last_known_good?.flags)
}

fn file() -> Result<Option<Vec<u8>>> {
    let path = Path::new(paths::CONFIG);
    if path.is_file() { files::read(path) } else { Ok(None) }
}

/// The configuration as its file has it now, if there is one.
pub fn from_file() -> Result<Option<Config>> {
    file()?.map(|bytes| parse(&bytes, flags().as_ref())).transpose()
}

/// The last one that worked.
pub fn accepted(ledger: &Ledger) -> Option<Config> {
    let accepted = ledger.last_known_good.as_ref()?;
    parse(accepted.config.expose().as_bytes(), accepted.flags.as_ref()).ok()
}

pub fn in_force() -> Option<Config> {
    accepted(&book::peek().ok()?)
}

/// What a command with a new configuration or new flags builds on. A file that an uninstall has
/// left behind is none of that.
pub fn earlier() -> Saved {
    if book::peek().is_ok_and(|ledger| ledger.goal.is_none()) {
        return Saved { text: None, flags: flags_file() };
    }
    let in_file = file().ok().flatten().map(|bytes| Secret::new(model::text::decode(&bytes)));
    let text = in_file.or_else(|| Some(book::peek().ok()?.last_known_good?.config));
    Saved { text, flags: flags() }
}
