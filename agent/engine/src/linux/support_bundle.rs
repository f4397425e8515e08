//! `debug --bundle`: logs and state in one archive, with secrets taken out.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use artifacts::files::{self, Explain};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::join_all;
use host::probes;
use model::config::{self, Activation, Bootstrap, Credential, Provider};
use model::ledger::{Ledger, Operation};
use model::redact::Redactor;
use model::{Result, Secret, paths};
use serde_json::{Value, json};

use super::diagnose::Diagnosis;
use crate::health::daemon_report;
use crate::services::probe;
use crate::state::StateDir;

/// The identity's files are not among them: only their secrets are read, to be taken out elsewhere.
const FILES: [&str; 16] = [
    paths::CONFIG,
    paths::PROFILE,
    paths::KUBELET_CONFIG,
    paths::CONTAINERD_CONFIG,
    paths::CONTAINERD_OWNER_CONFIG,
    paths::OVERLAY_MAP,
    paths::OVERLAY_MAP_CHANGES,
    "/etc/eks/kubelet/environment",
    "/etc/eks/kubelet/registration",
    "/var/lib/kubelet/kubeconfig",
    "/run/nodegraft/history.json",
    daemon_report::PATH,
    "/etc/os-release",
    "/etc/resolv.conf",
    "/proc/swaps",
    "/proc/meminfo",
];
const FOLDERS: [&str; 4] = [
    paths::CONTAINERD_DROP_INS,
    paths::CONTAINERD_FRAGMENTS,
    paths::CNI_CONFIG_DIR,
    "/etc/kubernetes/kubelet/config.json.d",
];
const UNITS: [&str; 6] = [
    paths::AGENT_UNIT,
    paths::KUBELET_UNIT,
    paths::CONTAINERD_UNIT,
    paths::OVERLAY_UNIT,
    paths::FIREWALL_UNIT,
    paths::AUTONOMY_UNIT,
];
const COMMANDS: [(&str, &str, &[&str]); 7] = [
    ("addresses", "ip", &["address"]),
    ("routes", "ip", &["route", "show", "table", "all"]),
    ("rules", "ip", &["rule"]),
    ("iptables", "iptables-save", &[]),
    ("nftables", "nft", &["list", "ruleset"]),
    ("disks", "df", &["--local", "-h"]),
    ("kernel", "uname", &["-a"]),
];

/// A file of the archive: its name, and its text before redaction.
type Member = (String, String);

pub async fn support_bundle(diagnosis: &Diagnosis, output: &Path) -> Result<()> {
    let mut members = copied_files();
    let mut ledger = StateDir::system().ledger().unwrap_or_default();
    let mut settings: Vec<String> = members.iter().map(|(_, text)| text.clone()).collect();
    settings.extend(take_settings(&mut ledger));

    let pretty = |value: Value| format!("{value:#}\n");
    members.extend([
        ("ledger.json".into(), pretty(json!(ledger))),
        ("checks.json".into(), pretty(json!({"checks": diagnosis.checks}))),
        ("status.json".into(), pretty(json!(diagnosis.health.status()))),
        ("overlay.json".into(), pretty(json!(probe::running_overlay().await))),
        ("version.txt".into(), format!("{}\n", env!("CARGO_PKG_VERSION"))),
    ]);
    members.extend(transcripts().await);
    let redactor = Redactor::new(known_secrets(&settings), &settings);
    pack(&members, &redactor, output).or_explain("write", output)
}

fn read_text(path: &Path) -> Option<String> {
    Some(model::text::decode(&files::read(path).ok()??).into_owned())
}

fn copied_files() -> Vec<Member> {
    // A CNI may keep a kubeconfig or a key beside its settings.
    let is_setting = |path: &PathBuf| {
        let extension = path.extension().and_then(|extension| extension.to_str());
        matches!(extension, Some("conf" | "conflist" | "json" | "toml"))
    };
    let listed = FOLDERS.iter().flat_map(|folder| files::list(Path::new(folder)));
    let paths = FILES.iter().map(PathBuf::from).chain(listed.filter(is_setting));
    paths.filter_map(|path| Some((format!("files{}", path.display()), read_text(&path)?))).collect()
}

/// Takes the ledger's copies of the settings out of it whole.
fn take_settings(ledger: &mut Ledger) -> Vec<String> {
    let mut settings = Vec::new();
    let mut take = |config: &mut Secret, fragments: &mut Vec<(String, String)>| {
        settings.push(std::mem::replace(config, Secret::new("")).expose().to_owned());
        settings.extend(fragments.drain(..).map(|(_, text)| text));
    };
    if let Some(last) = &mut ledger.last_known_good {
        take(&mut last.config, &mut last.containerd_fragments);
    }
    let upgrade = match &mut ledger.operation {
        Some(Operation::Upgrading(upgrade)) => Some(upgrade),
        Some(Operation::Removing(removal)) => removal.displaced.as_mut(),
        None => None,
    };
    if let Some(upgrade) = upgrade {
        for side in [&mut upgrade.from, &mut upgrade.to] {
            take(&mut side.config, &mut side.containerd_fragments);
        }
    }
    settings
}

async fn transcripts() -> Vec<Member> {
    let logs = UNITS.map(async |unit| {
        let arguments =
            ["--no-pager", "--output=short-iso-precise", "--lines=5000", "--unit", unit];
        (format!("logs/{unit}.log"), probes::transcript("journalctl", &arguments).await)
    });
    let outputs = COMMANDS.map(async |(name, tool, arguments)| {
        (format!("{name}.txt"), probes::transcript(tool, arguments).await)
    });
    [join_all(logs).await, join_all(outputs).await].concat()
}

/// The identity's keys, and the activation codes and tokens that the settings hold or point to.
fn known_secrets(settings: &[String]) -> Vec<String> {
    let mut known = Vec::new();
    for path in files::list(Path::new(paths::IDENTITY_DIR)) {
        let state = read_text(&path).unwrap_or_default();
        secrets_in(&serde_json::from_str(&state).unwrap_or_default(), false, &mut known);
    }
    for text in settings {
        let secret = match config::read_saved(text.as_bytes(), None).provider {
            Some(Provider::Ssm(Activation { code, .. })) => code,
            Some(Provider::Token(Bootstrap { token, .. })) => token,
            Some(Provider::RolesAnywhere { .. }) | None => continue,
        };
        known.extend(match secret {
            Credential::Given(code) => Some(code.expose().to_owned()),
            Credential::File(path) => read_text(Path::new(&path)).map(|code| code.trim().into()),
        });
    }
    known
}

fn secrets_in(value: &Value, is_secret: bool, found: &mut Vec<String>) {
    match value {
        Value::String(text) if is_secret => found.push(text.clone()),
        Value::Object(fields) => fields.iter().for_each(|(name, value)| {
            let names = ["key", "next_key", "fingerprint", "credentials", "wireguard", "tls"];
            secrets_in(
                value,
                name != "expires" && (is_secret || names.contains(&name.as_str())),
                found,
            )
        }),
        _ => {}
    }
}

fn pack(members: &[Member], redactor: &Redactor, output: &Path) -> std::io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(output)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in members {
        let text = redactor.clean(text);
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("nodegraft-debug/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.sync_all()
}
