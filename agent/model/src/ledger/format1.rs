//! The entries of format 1. It has two untyped strings, whose meaning depends on the entry's kind.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::entry::{self, Applied, Prior};
use crate::Digest;
use crate::resource::{Id, Kind};

#[derive(Serialize, Deserialize)]
pub struct Entry {
    recipe: String,
    origin: Origin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    digest: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mode: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part_of: Option<Id>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restarts: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "was", rename_all = "lowercase")]
enum Origin {
    Absent,
    Same,
    File { digest: Digest, mode: u32, uid: u32, gid: u32 },
    Link { target: String },
    Value { value: String },
}

pub fn decode(entries: BTreeMap<Id, Entry>) -> Result<BTreeMap<Id, entry::Entry>, String> {
    let decode_entry = |(id, old): (Id, Entry)| {
        let new = entry::Entry {
            component: old.recipe,
            prior: prior(id.kind, old.origin)?,
            digest: old.digest,
            mode: old.mode,
            applied: old.source.map(|source| applied(id.kind, source)),
            part_of: old.part_of,
            restarts: old.restarts,
        };
        Ok((id, new))
    };
    entries.into_iter().map(decode_entry).collect()
}

pub fn encode(entries: &BTreeMap<Id, entry::Entry>) -> BTreeMap<&Id, Entry> {
    let encode_entry = |new: entry::Entry| Entry {
        recipe: new.component,
        origin: origin(new.prior),
        digest: new.digest,
        mode: new.mode,
        source: new.applied.map(source),
        part_of: new.part_of,
        restarts: new.restarts,
    };
    entries.iter().map(|(id, new)| (id, encode_entry(new.clone()))).collect()
}

fn prior(kind: Kind, origin: Origin) -> Result<Prior, String> {
    let value = match origin {
        Origin::Absent => return Ok(Prior::Absent),
        Origin::Same => return Ok(Prior::Same),
        Origin::File { digest, mode, uid, gid } => {
            return Ok(Prior::File { digest, mode, uid, gid });
        }
        Origin::Link { target } => return Ok(Prior::Link { target }),
        Origin::Value { value } => value,
    };
    Ok(match kind {
        Kind::Package => Prior::Conffile { path: value },
        Kind::PackageSet => Prior::Packages { installed: split(&value) },
        Kind::Sysctl => Prior::Sysctl { value },
        Kind::Swap => Prior::Swap { areas: split(&value) },
        Kind::FirewallPort => Prior::FirewallRules { displaced: split(&value) },
        Kind::FirewallTrust => Prior::Trusted { scope: value },
        Kind::FirewallPolicy => Prior::FirewallPolicy { policy: value },
        Kind::Unit => Prior::Running,
        Kind::Label => Prior::Label { value },
        _ => return Err(format!("an entry of the kind {kind} has no earlier value")),
    })
}

fn origin(prior: Prior) -> Origin {
    let value = match prior {
        Prior::Absent => return Origin::Absent,
        Prior::Same => return Origin::Same,
        Prior::File { digest, mode, uid, gid } => return Origin::File { digest, mode, uid, gid },
        Prior::Link { target } => return Origin::Link { target },
        Prior::Conffile { path } => path,
        Prior::Packages { installed } => join(installed),
        Prior::Sysctl { value } | Prior::Label { value } => value,
        Prior::Swap { areas } => join(areas),
        Prior::FirewallRules { displaced } => join(displaced),
        Prior::Trusted { scope } => scope,
        Prior::FirewallPolicy { policy } => policy,
        Prior::Running => "running".into(),
    };
    Origin::Value { value }
}

fn applied(kind: Kind, source: String) -> Applied {
    match kind {
        Kind::PackagedBinary => Applied::PackagedFile { package: source },
        Kind::PackageSet => Applied::Packages { added: split(&source) },
        Kind::ModuleBlacklist => Applied::Boot { id: source },
        _ => Applied::Download { url: source },
    }
}

fn source(applied: Applied) -> String {
    match applied {
        Applied::Download { url } => url,
        Applied::PackagedFile { package } => package,
        Applied::Packages { added } => join(added),
        Applied::Boot { id } => id,
    }
}

fn split<T: FromIterator<String>>(lines: &str) -> T {
    lines.split_terminator('\n').map(str::to_owned).collect()
}

fn join(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join("\n")
}
