//! `upgrade --agent`: nodegraft replaces itself.
//!
//! The old program stays beside the new one until that has proved itself. A unit runs the old one,
//! now and at each boot, to wait for the driver lock and then take back whatever is unproved. So a
//! rollback depends neither on the new program nor on this process.

use std::path::Path;
use std::time::Duration;

use host::cache::Cache;
use host::download::Downloads;
use host::files::{self, Explain, Staged};
use host::net::Http;
use host::units::{self, Unit};
use host::{blocking, detect};
use model::ledger::{Entry, Origin};
use model::paths::{self, AGENT, AGENT_UNIT, OVERLAY_UNIT, PREVIOUS_AGENT};
use model::release::Download;
use model::resource::Id;
use model::{Digest, Problem, Result, Version};

use super::trial::Abilities;
use crate::session::{self, Options};
use crate::{book, recall};

const GUARD: &str = "nodegraft-rollback.service";
/// The list that `make dist` puts beside the programs.
const CHECKSUMS: &str = "SHA256SUMS";

pub struct Order {
    /// A path or a URL.
    pub program: String,
    pub digest: Option<Digest>,
    pub timeout: Duration,
}

pub struct Replaced {
    pub name: String,
    pub from: Option<Version>,
    pub to: Version,
    pub changed: bool,
}

pub async fn replace(order: &Order, options: &Options) -> Result<Replaced> {
    if detect::is_packaged() {
        return Err(Problem::new(
            format!("cannot replace {AGENT}"),
            "a package owns it",
            "Upgrade the package nodegraft with apt or dnf.",
        ));
    }
    let _driver = session::drive("nodegraft upgrade --agent").await?;
    let ledger = book::peek()?;
    let name = ledger
        .has_joined()
        .then_some(ledger.profile)
        .flatten()
        .ok_or_else(recall::not_joined)?
        .node_name;
    take_back().await?;

    let (agent, cache) = (Path::new(AGENT), Cache::new(paths::CACHE));
    let digest = obtain(order, &cache, options).await?;
    let staged = Staged::copy(agent, 0o755, None, &cache.path(&digest));
    files::remove(&cache.path(&digest))?;
    let staged = staged?;
    let (from, to) =
        (detect::agent_version(agent).await.ok(), detect::agent_version(staged.waiting()).await?);
    if files::digest(agent).is_ok_and(|now| now == digest) {
        return Ok(Replaced { name, from, to, changed: false });
    }

    let before = Abilities::now(options).await;
    // The program that is installed may be the very reason for this upgrade.
    let old = if from.is_some() { agent.to_owned() } else { detect::own_program() };
    book::before_upgrade::keep()?;
    Staged::copy(Path::new(PREVIOUS_AGENT), 0o755, None, &old)?.commit()?;
    let tried = async {
        post_guard().await?;
        tracing::info!("switching to nodegraft {to}");
        install(staged, digest).await?;
        before.come_back(order.timeout).await
    };
    if let Err(why) = tried.await {
        tracing::warn!("rolling back, because {}", why.what);
        let back = take_back().await;
        units::stop(GUARD).await?;
        let cause = format!("{}: {}", why.what, why.cause);
        return Err(match back {
            Ok(()) => Problem::new(
                format!("nodegraft {to} failed, and was rolled back"),
                cause,
                "The node works as before. See `journalctl -u nodegraft -u nodegraft-overlay`.",
            ),
            Err(second) => Problem::new(
                format!("nodegraft {to} failed, and so did the rollback"),
                format!("{cause}\nThen {}: {}", second.what, second.cause),
                "Run `nodegraft debug`.",
            ),
        });
    }
    files::remove(Path::new(PREVIOUS_AGENT))?;
    units::stop(GUARD).await?;
    dismiss_guard().await?;
    Ok(Replaced { name, from, to, changed: true })
}

/// What the guard's unit runs.
pub async fn restore() -> Result<()> {
    let _driver = session::take(paths::DRIVER_LOCK, GUARD).await?;
    take_back().await
}

/// Leaves the program in the cache.
async fn obtain(order: &Order, cache: &Cache, options: &Options) -> Result<Digest> {
    let Order { program, digest: expected, .. } = order;
    if program.contains("://") {
        if expected.is_none() && !program.starts_with("https://") {
            return Err(Problem::new(
                "cannot verify the new nodegraft",
                "its URL is not https://, and no checksum is given",
                "Add --sha256.",
            ));
        }
        let folder = program.rsplit_once('/').unwrap_or_default().0;
        let checksum_url = format!("{folder}/{CHECKSUMS}");
        let download = Download {
            name: "nodegraft".into(),
            url: program.clone(),
            gzip_url: None,
            checksum_url,
        };
        let downloads = Downloads::new(Http::public()?, cache.clone(), options.progress.clone());
        return downloads.fetch(&download, expected.as_ref()).await;
    }
    let (path, cache, expected) = (Path::new(program).to_owned(), cache.clone(), expected.clone());
    blocking(move || {
        let expected = match expected {
            Some(digest) => digest,
            None => expected_digest(&path)?,
        };
        let file = std::fs::File::open(&path).or_explain("read", &path)?;
        cache.receive(file, &expected)?.then(|| expected.clone()).ok_or_else(|| {
            Problem::new(
                format!("{} fails its checksum", path.display()),
                format!("its SHA-256 is not {expected}"),
                "Copy it again. The node is unchanged.",
            )
        })
    })
    .await
}

/// What the list beside the program says, or without a list the program's own digest. A list that
/// cannot be read is an error, since the user would think the program verified.
fn expected_digest(program: &Path) -> Result<Digest> {
    let list_path = program.with_file_name(CHECKSUMS);
    let own = || files::digest(program).or_explain("read", program);
    let Some(list) = files::read(&list_path)? else { return own() };
    let list = model::text::decode(&list);
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    if let Some(listed) = Digest::from_checksums(&list, &name) {
        return Ok(listed);
    }
    // The program may have been renamed, or the list may be about other files.
    if list.split_whitespace().any(|word| Digest::parse(word).is_some()) {
        return own();
    }
    Err(Problem::new(
        format!("cannot use the checksum file {}", list_path.display()),
        "it holds no SHA-256, or is not UTF-8 text",
        "Copy it again, or give --sha256. The node is unchanged.",
    ))
}

/// Puts the program in place, where repair will keep it, and restarts what runs it.
async fn install(staged: Staged, digest: Digest) -> Result<()> {
    let note = |ledger: &mut model::ledger::Ledger| {
        let entry = ledger.entries.entry(Id::file(AGENT));
        let entry = entry.or_insert_with(|| Entry::new("agent", Origin::Same));
        (entry.digest, entry.mode) = (Some(digest), Some(0o755));
    };
    {
        let _pass = session::take(paths::CONVERGE_LOCK, "nodegraft upgrade --agent").await?;
        book::before_upgrade::restore_if_needed()?;
        book::Book::on_this_machine()?.update(note).await?;
        staged.commit()?;
        // A round of the old service must not get between these.
        units::stop(AGENT_UNIT).await?;
    }
    let overlay = match Unit::look_up(OVERLAY_UNIT).await?.starts_at_boot() {
        true => units::restart(OVERLAY_UNIT, None).await,
        false => Ok(()),
    };
    overlay.and(units::restart(AGENT_UNIT, None).await)
}

async fn take_back() -> Result<()> {
    let previous = Path::new(PREVIOUS_AGENT);
    let mut restarted = Ok(());
    if previous.exists() {
        let digest = files::digest(previous).or_explain("read", previous)?;
        // A hung round of the new service would hold the converge lock.
        units::stop(AGENT_UNIT).await?;
        restarted =
            install(Staged::copy(Path::new(AGENT), 0o755, None, previous)?, digest.clone()).await;
        if !files::digest(Path::new(AGENT)).is_ok_and(|now| now == digest) {
            return restarted;
        }
        files::remove(previous)?;
        tracing::info!("the earlier nodegraft is back");
    }
    dismiss_guard().await.and(restarted)
}

async fn post_guard() -> Result<()> {
    let (file, text) =
        (paths::unit_file(GUARD), include_str!("../../../../systemd/agent-rollback.service"));
    files::write(Path::new(&file), 0o644, text.as_bytes())?;
    let [at_boot, _] = units::start_links(GUARD);
    Staged::link(&at_boot, &file)?.commit()?;
    units::restart(GUARD, Some(&file)).await
}

async fn dismiss_guard() -> Result<()> {
    book::before_upgrade::discard()?;
    let file = paths::unit_file(GUARD);
    if !Path::new(&file).exists() {
        return Ok(());
    }
    units::disable(GUARD)?;
    files::remove(Path::new(&file))?;
    units::reload().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_list_counts_however_it_was_saved() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("nodegraft");
        std::fs::write(&program, "damaged").unwrap();
        assert_eq!(expected_digest(&program), Ok(Digest::of("damaged")));

        let published = Digest::of("whole");
        let list = format!("{published}  nodegraft\r\n{}  other\r\n", Digest::of("other"));
        let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        let with_list = |bytes: Vec<u8>| {
            std::fs::write(folder.path().join(CHECKSUMS), bytes).unwrap();
            expected_digest(&program)
        };
        let marked = format!("\u{feff}{list}");
        assert_eq!(with_list(utf16(&marked)), Ok(published.clone()));
        assert_eq!(with_list(marked.into_bytes()), Ok(published));
        assert!(with_list(utf16(&list)).unwrap_err().cause.contains("no SHA-256"));
    }
}
