//! The shared credentials file that the EKS Pod Identity agent reads. That agent mounts the
//! directory, so only the file is ever replaced.

use std::path::Path;

use aws::Credentials;
use host::files;
use model::{Result, paths};

const MARK: &str = "# nodegraft renews this profile.";

/// Writes the default profile, or with `None` takes ours out. Other profiles stay.
pub fn update(credentials: Option<&Credentials>) -> Result<()> {
    let path = Path::new(paths::CREDENTIALS_FILE);
    let bytes = files::read(path)?.unwrap_or_default();
    let before = String::from_utf8_lossy(&bytes);
    let ours = before.contains(MARK);
    if !ours && credentials.is_none() {
        return Ok(());
    }
    if !ours && !bytes.is_empty() {
        files::write(&path.with_extension("before-nodegraft"), 0o600, &bytes)?;
    }
    match render(&before, credentials) {
        after if after == before => Ok(()),
        after if after.is_empty() => files::remove(path),
        after => files::write(path, 0o600, after.as_bytes()),
    }
}

fn render(before: &str, credentials: Option<&Credentials>) -> String {
    let mut in_default = false;
    let others = before.lines().filter(|line| {
        if line.trim_start().starts_with('[') {
            in_default = line.trim() == "[default]";
        }
        !in_default
    });
    let mut text: String = others.flat_map(|line| [line, "\n"]).collect();
    if let Some(credentials) = credentials {
        text += &format!(
            "[default]\n{MARK}\naws_access_key_id = {}\naws_secret_access_key = {}\naws_session_token = {}\n",
            credentials.access_key_id,
            credentials.secret_access_key.expose(),
            credentials.session_token.expose()
        );
    }
    text
}
