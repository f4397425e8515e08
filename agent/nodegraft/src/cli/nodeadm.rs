//! The parts of nodeadm's command line that nodegraft would not have by itself.

use std::ffi::OsString;
use std::path::Path;

use clap::Args;
use model::skips::{self, Skip};
use model::{Problem, Result, config};

const SWITCHES: [&str; 5] = ["--development", "--force", "-f", "--no-color", "--private-mode"];

/// The binary's name, without its directory.
pub fn is_called(name: &str) -> bool {
    Path::new(&std::env::args_os().next().unwrap_or_default()).ends_with(name)
}

/// Drops the flags that do nothing in nodeadm either, and reads Go's `--switch=true`.
pub fn translated(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut rest = arguments.peekable();
    let mut kept = Vec::new();
    let names_daemons = |next: &OsString| {
        next.to_string_lossy().split(',').all(|name| matches!(name, "containerd" | "kubelet"))
    };
    while let Some(argument) = rest.next() {
        let text = argument.to_string_lossy();
        match text.split_once('=').map_or((&*text, None), |(flag, value)| (flag, Some(value))) {
            ("-d" | "--daemon", None) => drop(rest.next_if(names_daemons)),
            ("-d" | "--daemon" | "--development", _) => {}
            (flag, Some("false")) if SWITCHES.contains(&flag) => {}
            (flag, Some("true")) if SWITCHES.contains(&flag) => kept.push(flag.into()),
            _ => kept.push(argument.clone()),
        }
    }
    kept
}

#[derive(Args)]
pub struct Skips {
    /// Checks and steps to leave out, by nodeadm's names, such as pod-validation
    #[arg(short = 's', long = "skip", value_name = "NAMES", value_delimiter = ',')]
    pub names: Vec<String>,
}

impl Skips {
    fn all(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| name.trim()).filter(|name| !name.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.all().any(|given| given == name)
    }

    pub fn lasting(&self) -> skips::Skips {
        self.all().filter_map(Skip::parse).collect()
    }

    /// nodeadm takes any name, so one that `command` does not know is no error.
    pub fn warn_of_others(&self, command: &str, own: &[&str]) {
        let is_known = |name: &&str| {
            own.contains(name) || skips::has_no_effect(name) || Skip::parse(name).is_some()
        };
        for name in self.all().filter(|name| !is_known(name)) {
            tracing::warn!("ignoring --skip {name:?}, which is no step of {command}");
        }
    }
}

#[derive(Args)]
pub struct Mirror {
    /// Another manifest of releases: an https:// URL, file://PATH or a path
    #[arg(short, long = "manifest-override", value_name = "MANIFEST")]
    pub manifest: Option<String>,

    /// For install and upgrade: only what that manifest lists, with no containerd and no packages
    #[arg(long)]
    pub private_mode: bool,
}

impl Mirror {
    pub fn manifest(&self) -> Result<Option<String>> {
        if self.private_mode && self.manifest.is_none() {
            return Err(Problem::new(
                "cannot use --private-mode",
                "it needs a manifest that says where the software is",
                "Add --manifest-override with the file that `sync-artifacts` has written.",
            ));
        }
        self.manifest.as_deref().map(manifest_location).transpose()
    }
}

/// A path is made absolute, since it may be saved.
pub fn manifest_location(text: &str) -> Result<String> {
    let path = if text.contains("://") { text.strip_prefix("file://") } else { Some(text) };
    let path = path.and_then(|path| std::path::absolute(path).ok());
    let location = path.map_or(text.into(), |path| path.to_string_lossy().into_owned());
    config::manifest_location(&location).map_err(|error| {
        Problem::new(
            "cannot use the manifest that is named",
            format!("it {}", error.cause),
            error.fix,
        )
    })
}

/// The credential provider for ECR that nodeadm's variable names.
pub fn image_provider() -> Result<Option<String>> {
    const VARIABLE: &str = "ECR_CREDENTIAL_PROVIDER_BIN_PATH";
    let usual = Path::new(model::paths::IMAGE_PROVIDER_DIR).join(model::paths::IMAGE_PROVIDER_NAME);
    match std::env::var(VARIABLE).ok().filter(|path| !path.is_empty() && Path::new(path) != usual) {
        Some(path) if !Path::new(&path).is_file() => Err(Problem::new(
            format!("cannot use {VARIABLE}"),
            format!("{path:?} is not a file"),
            "Name the provider's binary, or unset the variable to let nodegraft get the credentials for ECR.",
        )),
        path => Ok(path),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use clap::Parser;

    use super::*;
    use crate::cli::{Cli, Command};

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn idle_flags_go_and_others_stay() {
        for (given, expected) in [
            ("nodeadm -d init -c x", "nodeadm init -c x"),
            ("nodeadm init -d kubelet,containerd --daemon=kubelet -c x", "nodeadm init -c x"),
            ("nodeadm install -d 1.34 --development", "nodeadm install 1.34"),
            ("nodeadm uninstall --force=true --private-mode=false", "nodeadm uninstall --force"),
            (
                "nodeadm init --label a=true --zone=false",
                "nodeadm init --label a=true --zone=false",
            ),
        ] {
            assert_eq!(translated(words(given).into_iter()), words(expected));
        }
    }

    #[test]
    fn durations_are_read_as_go_reads_them() {
        for (text, millis) in [
            ("1h23s", 3_623_000),
            ("1.5h", 5_400_000),
            ("0", 0),
            ("2m0.5s", 120_500),
            ("300ms", 300),
        ] {
            let cli = Cli::parse_from(["nodeadm", "install", "1.34", "-t", text]);
            let Command::Install(install) = cli.command else { panic!("another command") };
            assert_eq!(install.timeout, Duration::from_millis(millis), "{text}");
        }
    }
}
