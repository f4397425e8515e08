//! The shared credentials file that the EKS Pod Identity agent reads. That agent mounts the
//! directory, so only the file is ever replaced.

use std::path::{Path, PathBuf};

use artifacts::files;
use aws::Credentials;
use model::profile::{AuthMethod, Profile};
use model::{Digest, Result, paths};

use crate::{aws_profiles, ssm_agent};

const MARK: &str = "# nodegraft renews this profile.";

/// Of the file as it was before ours.
pub fn copy() -> PathBuf {
    Path::new(paths::CREDENTIALS_FILE).with_extension("before-nodegraft")
}

/// Keeps the file as the node's `profile` wants it.
pub fn follow(profile: &Profile, credentials: &Credentials) -> Result<()> {
    // nodeadm's link leads to the agent's credentials, which may be another identity's by now.
    let is_stale = profile.credentials_file && profile.auth_method != AuthMethod::SsmAgent;
    if is_stale && let Some(link) = ssm_agent::credentials_link() {
        files::remove(&link)?;
    }
    update(if profile.credentials_file { Some(credentials) } else { None })
}

/// Writes the default profile, or with `None` puts back the one that was there before ours. Other
/// profiles stay.
fn update(credentials: Option<&Credentials>) -> Result<()> {
    if ssm_agent::credentials_link().is_some() {
        return Ok(());
    }
    let path = Path::new(paths::CREDENTIALS_FILE);
    let copy = copy();
    let bytes = files::read(path)?.unwrap_or_default();
    let before = model::text::decode(&bytes);
    let ours = before.contains(MARK);
    if !ours && credentials.is_none() {
        return Ok(());
    }
    if !ours && !bytes.is_empty() {
        if let Some(older) = files::read(&copy)?.filter(|older| *older != bytes) {
            let name = format!("before-nodegraft.{:.12}", Digest::of(&older).as_str());
            files::write(&path.with_extension(name), 0o600, &older)?;
        }
        files::write(&copy, 0o600, &bytes)?;
    }
    let default = match credentials {
        Some(credentials) => format!(
            "[default]\n{MARK}\naws_access_key_id = {}\naws_secret_access_key = {}\naws_session_token = {}\n",
            credentials.access_key_id,
            credentials.secret_access_key.expose(),
            credentials.session_token.expose()
        ),
        None => aws_profiles::only(
            &model::text::decode(&files::read(&copy)?.unwrap_or_default()),
            "default",
        ),
    };
    match aws_profiles::without(&before, "default") + &default {
        after if after == before => Ok(()),
        after if after.is_empty() => files::remove(path),
        after => files::write(path, 0o600, after.as_bytes()),
    }
}

/// Also removes the copy of a file that is back as it was, and the directories if that empties them.
pub fn withdraw() -> Result<()> {
    update(None)?;
    let path = Path::new(paths::CREDENTIALS_FILE);
    let copy = copy();
    if files::read(&copy)? == files::read(path)? {
        files::remove(&copy)?;
    }
    path.ancestors().skip(1).take(2).for_each(host::remove_tree::remove_if_empty);
    Ok(())
}
