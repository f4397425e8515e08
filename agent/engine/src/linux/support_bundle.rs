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
use model::ledger::Operation;
use model::redact::Redactor;
use model::{Result, Secret, paths};
use serde_json::{Value, json};

use super::diagnose::Diagnosis;
use crate::resources::probe;
use crate::state::StateDir;

/// The identity's files are not among them: only their secrets are read, to be taken out elsewhere.
const FILES: [&str; 14] = [
    paths::CONFIG,
    paths::PROFILE,
    paths::KUBELET_CONFIG,
    paths::CONTAINERD_CONFIG,
    paths::CONTAINERD_OWNER_CONFIG,
    paths::OVERLAY_MAP,
    "/etc/eks/kubelet/environment",
    "/etc/eks/kubelet/registration",
    "/var/lib/kubelet/kubeconfig",
    "/run/nodegraft/history.json",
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
const UNITS: [&str; 4] =
    [paths::AGENT_UNIT, paths::KUBELET_UNIT, paths::CONTAINERD_UNIT, paths::OVERLAY_UNIT];
const COMMANDS: [(&str, &str, &[&str]); 6] = [
    ("addresses", "ip", &["address"]),
    ("routes", "ip", &["route", "show", "table", "all"]),
    ("rules", "ip", &["rule"]),
    ("iptables", "iptables-save", &[]),
    ("disks", "df", &["--local", "-h"]),
    ("kernel", "uname", &["-a"]),
];

pub async fn support_bundle(diagnosis: &Diagnosis, output: &Path) -> Result<()> {
    let text = |path: &Path| Some(model::text::decode(&files::read(path).ok()??).into_owned());
    let pretty = |value: Value| format!("{value:#}\n");
    // A CNI may keep a kubeconfig or a key beside its settings.
    let is_setting = |path: &PathBuf| {
        ["conf", "conflist", "json", "toml"]
            .iter()
            .any(|one| path.extension() == Some(one.as_ref()))
    };
    let places = FILES
        .iter()
        .map(PathBuf::from)
        .chain(FOLDERS.iter().flat_map(|one| files::list(Path::new(one))).filter(is_setting));
    let mut members: Vec<(String, String)> = places
        .filter_map(|path| Some((format!("files{}", path.display()), text(&path)?)))
        .collect();

    // The ledger's copies of the settings are taken out whole.
    let mut ledger = StateDir::system().ledger().unwrap_or_default();
    let mut settings: Vec<String> = members.iter().map(|(_, text)| text.clone()).collect();
    let mut texts: Vec<(&mut Secret, &mut Vec<_>)> = Vec::new();
    texts.extend(
        ledger.last_known_good.as_mut().map(|one| (&mut one.config, &mut one.containerd_fragments)),
    );
    let upgrade = match &mut ledger.operation {
        Some(Operation::Upgrading(upgrade)) => Some(upgrade),
        Some(Operation::Removing(removal)) => removal.displaced.as_mut(),
        None => None,
    };
    if let Some(upgrade) = upgrade {
        texts.extend(
            [&mut upgrade.from, &mut upgrade.to]
                .map(|one| (&mut one.config, &mut one.containerd_fragments)),
        );
    }
    for (config, fragments) in texts {
        settings.push(std::mem::replace(config, Secret::new("")).expose().to_owned());
        settings.extend(fragments.drain(..).map(|(_, text)| text));
    }
    members.extend([
        ("ledger.json".into(), pretty(json!(ledger))),
        ("checks.json".into(), pretty(json!({"checks": diagnosis.checks}))),
        ("status.json".into(), pretty(json!(diagnosis.health))),
        ("overlay.json".into(), pretty(json!(probe::running_overlay().await))),
        ("version.txt".into(), format!("{}\n", env!("CARGO_PKG_VERSION"))),
    ]);
    let logs = UNITS.map(async |unit| {
        let arguments =
            ["--no-pager", "--output=short-iso-precise", "--lines=5000", "--unit", unit];
        (format!("logs/{unit}.log"), probes::transcript("journalctl", &arguments).await)
    });
    let answers = COMMANDS.map(async |(name, program, arguments)| {
        (format!("{name}.txt"), probes::transcript(program, arguments).await)
    });
    members.extend([join_all(logs).await, join_all(answers).await].concat());

    let mut known = Vec::new();
    for state in files::list(Path::new(paths::IDENTITY_DIR)).iter().filter_map(|path| text(path)) {
        secrets_in(&serde_json::from_str(&state).unwrap_or_default(), false, &mut known);
    }
    for provider in
        settings.iter().filter_map(|text| config::read_saved(text.as_bytes(), None).provider)
    {
        known.extend(match provider {
            Provider::Ssm(Activation { code: secret, .. })
            | Provider::Token(Bootstrap { token: secret, .. }) => match secret {
                Credential::Given(code) => Some(code.expose().to_owned()),
                Credential::File(path) => text(Path::new(&path)).map(|code| code.trim().into()),
            },
            Provider::RolesAnywhere { .. } => None,
        });
    }
    pack(&members, &Redactor::new(known, &settings), output).or_explain("write", output)
}

fn secrets_in(value: &Value, secret: bool, found: &mut Vec<String>) {
    match value {
        Value::String(text) if secret => found.push(text.clone()),
        Value::Object(fields) => fields.iter().for_each(|(name, value)| {
            let names = ["key", "next_key", "fingerprint", "credentials", "wireguard", "tls"];
            secrets_in(
                value,
                name != "expires" && (secret || names.contains(&name.as_str())),
                found,
            )
        }),
        _ => {}
    }
}

fn pack(members: &[(String, String)], redactor: &Redactor, output: &Path) -> std::io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(output)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in members {
        let (text, mut header) = (redactor.clean(text), tar::Header::new_gnu());
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("nodegraft-debug/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.sync_all()
}
