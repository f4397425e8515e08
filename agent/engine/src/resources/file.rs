//! Anything at one path: a text, a link, a binary or a signing key.

use std::io::Write;
use std::path::{Path, PathBuf};

use artifacts::blocking;
use artifacts::files::{self, Explain, Staged};
use model::facts::Facts;
use model::ledger::{Applied, Entry, Ledger, Prior};
use model::release::Download;
use model::resource::{Id, Observed, Resource, Spec};
use model::{Digest, Result, Secret, removal};

use super::context::HostContext;
use super::placement::{self, Placement};
use super::{reload, signing_key};
use crate::services::hook;

const EXECUTABLE: u32 = 0o755;

enum Content {
    Text { text: Secret, mode: u32 },
    Link { target: String },
    Binary { source: PathBuf, digest: Digest },
}

pub async fn observe(id: &Id) -> Result<Observed> {
    placement::observe(Path::new(&id.name)).await
}

/// Has the installed software read a text that would change, with nothing put in place.
pub async fn validate(resource: &Resource, facts: &Facts) -> Result<()> {
    let (Some(validator), Spec::File { path, text, .. }) = (resource.validator, &resource.spec)
    else {
        return Ok(());
    };
    let text = text.expose().as_bytes();
    let is_in_place = files::read(Path::new(path)).is_ok_and(|now| now.as_deref() == Some(text));
    if is_in_place || !validator.is_installed(facts) {
        return Ok(());
    }
    // The text may hold a secret, and this directory is not on a disk.
    let run = Path::new("/run");
    let mut file = tempfile::NamedTempFile::new_in(run).or_explain("write in", run)?;
    file.write_all(text).or_explain("write in", run)?;
    hook::validate(validator, file.path()).await
}

pub async fn apply_text(
    context: &HostContext,
    resource: &Resource,
    text: &Secret,
    mode: u32,
) -> Result<()> {
    write(context, resource, Content::Text { text: text.clone(), mode }, None).await
}

pub async fn apply_link(context: &HostContext, resource: &Resource, target: &str) -> Result<()> {
    write(context, resource, Content::Link { target: target.to_owned() }, None).await
}

/// Copies the binary at `source`, or else the running one.
pub async fn apply_copy(
    context: &HostContext,
    resource: &Resource,
    digest: &Digest,
    source: Option<&str>,
) -> Result<()> {
    let source = source.map_or_else(host::detect::own_binary, PathBuf::from);
    write(context, resource, Content::Binary { source, digest: digest.clone() }, None).await
}

pub async fn apply_key(context: &HostContext, resource: &Resource, url: &str) -> Result<()> {
    let text = Secret::new(signing_key::cached(context, url).await?);
    write(context, resource, Content::Text { text, mode: 0o644 }, Some(url)).await
}

pub async fn apply_download(
    context: &HostContext,
    resource: &Resource,
    download: &Download,
) -> Result<()> {
    let digest = context.fetch(&resource.id(), download).await?;
    let content = Content::Binary { source: context.cache.path(&digest), digest };
    write(context, resource, content, Some(&download.url)).await
}

pub async fn revert(context: &HostContext, id: &Id, prior: &Prior) -> Result<()> {
    let path = Path::new(&id.name);
    if placement::is_left_behind_mount(context, path)? {
        return Ok(());
    }
    if removal::rule(id).is_some_and(|rule| rule.stays_if_packaged) && host::detect::is_packaged() {
        return Ok(());
    }
    placement::restore(context, path, prior).await
}

async fn write(
    context: &HostContext,
    resource: &Resource,
    content: Content,
    url: Option<&str>,
) -> Result<()> {
    let id = resource.id();
    let path = PathBuf::from(&id.name);
    placement::prepare(context, resource, path.parent().unwrap_or(&path)).await?;
    let placement = blocking(move || stage(&path, content)).await?;
    if let Some(validator) = resource.validator {
        hook::validate(validator, placement.staged.waiting()).await?;
    }
    let applied = url.map(|url| Applied::Download { url: url.to_owned() });
    let entry = Entry { applied, ..placement.entry(context, resource).await? };
    let is_in_place = entry.prior == Prior::Same;
    let claim = |ledger: &mut Ledger| {
        let outdated = resource.outdates(ledger);
        ledger.restarts_owed.extend(outdated.into_iter().map(String::from));
        ledger.claim(id, entry);
    };
    context.ledger.update(claim).await?;
    if is_in_place {
        return Ok(());
    }
    reload::around_write(context, resource, blocking(move || placement.commit())).await
}

fn stage(path: &Path, content: Content) -> Result<Placement> {
    match content {
        Content::Text { text, mode } => {
            let staged = Staged::bytes(path, mode, text.expose().as_bytes())?;
            Ok(Placement::file(staged, Digest::of(text.expose()), mode))
        }
        Content::Link { target } => Placement::link(path, target),
        Content::Binary { source, digest } => {
            let staged = Staged::copy(path, EXECUTABLE, None, &source)?;
            Ok(Placement::file(staged, digest, EXECUTABLE))
        }
    }
}
