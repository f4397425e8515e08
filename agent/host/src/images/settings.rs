//! containerd's settings on the disk, and their validation by containerd.

use std::path::Path;

use artifacts::files;
use model::redact::Redactor;
use model::runtime::fragments::Files;
use model::runtime::{SandboxSettings, registries};
use model::{Problem, Result, paths, text};
use pki::Certificate;

use crate::process::Command;

/// A pattern may match a file that is no configuration at all.
const MAX_FILE: usize = 1 << 20;

pub struct SettingsFiles;

impl Files for SettingsFiles {
    fn read(&self, path: &str) -> Result<Option<String>> {
        let path = Path::new(path);
        if !path.is_file() {
            return Ok(None);
        }
        Ok(Some(text::decode(&files::read_at_most(path, MAX_FILE)?).into_owned()))
    }

    fn glob(&self, pattern: &str) -> Result<Vec<String>> {
        // Go has no recursive wildcard, and negates a class with a caret.
        let mut translated = pattern.replace("[^", "[!");
        while translated.contains("**") {
            translated = translated.replace("**", "*");
        }
        let matches = glob::glob(&translated).map_err(|error| {
            Problem::new(
                format!("cannot use containerd's import {pattern}"),
                error.msg,
                "Correct the pattern in `imports`.",
            )
        })?;
        let found = matches.flatten().filter(|path| path.is_file());
        Ok(found.map(|path| path.to_string_lossy().into_owned()).collect())
    }
}

pub fn sandbox_settings() -> SandboxSettings {
    SandboxSettings::parse(&crate::system_files::text(paths::CONTAINERD_CONFIG))
}

/// Has containerd read a configuration, so that a broken one never replaces one that works.
pub async fn check_configuration(path: &Path) -> Result<()> {
    let dump = Command::new("containerd", ["--config", &path.to_string_lossy(), "config", "dump"]);
    let fix = "Correct the setting in spec.containerd.config, or in the file under /etc/containerd \
               that has it. The old settings stay in force.";
    dump.run("containerd refuses its new settings", fix).await.map_err(|problem| {
        // containerd quotes a value of the wrong type, which may be a password.
        let redactor = Redactor::new([], &[crate::system_files::text(path)]);
        Problem { cause: redactor.clean(&problem.cause), ..problem }
    })
}

/// Checks each CA file that a `hosts.toml` of ours names.
pub fn check_registry_cas(hosts_toml: &Path) -> Result<()> {
    let paths = registries::ca_files_in(&crate::system_files::text(hosts_toml));
    paths.iter().try_for_each(|path| check_registry_ca(path))
}

/// containerd reads the file at each pull, and fails the pull if it cannot use it.
pub fn check_registry_ca(path: &str) -> Result<()> {
    let file = Path::new(path);
    let refuse = |cause, fix| {
        Err(Problem::new(format!("cannot use the registry's caFile {path}"), cause, fix))
    };
    if !file.is_file() {
        return refuse("there is no such file", "Put it there, or give its text in `ca`.");
    }
    let bytes = files::read_at_most(file, MAX_FILE)?;
    if Certificate::all_in(&String::from_utf8_lossy(&bytes)).is_empty() {
        let fix = "Save it as PEM in plain UTF-8, with no byte-order mark.";
        return refuse("it has no certificate that containerd could read", fix);
    }
    Ok(())
}
