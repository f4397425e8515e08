//! The `containerd.registries` block.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use url::{Host, Url};

use super::placeholders;
use super::reader::Field;
use super::values::{absolute_path, one_or_more};
use super::yaml::Value;
use crate::diagnostic::FieldError;
use crate::names::is_dns_name;
use crate::runtime::registries::{DEFAULT, Registries, Registry, names_a_host};

const KEYS: [&str; 4] = ["mirrors", "fallback", "ca", "caFile"];
const MIRROR_FIX: &str = "Write it like https://mirror.example.com.";
const LOGIN_FIX: &str = "Leave it out, and give the pods an image pull secret.";
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

pub fn read(field: &Field<'_>) -> Registries {
    let entry = |(name, item): (&str, Field<'_>)| {
        // An error of the item's would show its name.
        if name.contains('@') {
            field.report(FieldError::new("has a login in a registry's name", LOGIN_FIX));
            return None;
        }
        let name = item.accept(registry_name(name))?;
        if ["registry-1.docker.io", "registry.hub.docker.com"].contains(&name) {
            item.warn(FieldError::new(
                "counts only for images that are named with this very host",
                "For Docker Hub's images, write docker.io.",
            ));
        }
        Some((name.to_owned(), registry(&item)))
    };
    field.entries().into_iter().filter_map(entry).collect()
}

fn registry_name(text: &str) -> Result<&str, FieldError> {
    let (host, port) = placeholders::check(text)?.split_once(':').unwrap_or((text, "443"));
    let is_port = port.parse::<u16>().is_ok_and(|number| number > 0 && number.to_string() == port);
    let fix = match text {
        "*" | "default" => "For every other registry, write _default.",
        "index.docker.io" | "hub.docker.com" => "For Docker Hub's images, write docker.io.",
        DEFAULT => return Ok(text),
        _ if names_a_host(text) && is_dns_name(host) && is_port => return Ok(text),
        _ => {
            "Write it like docker.io or registry.example.com:5000, in lower case, with no scheme and no path."
        }
    };
    Err(FieldError::new("is not a registry's name as containerd sees it in an image's", fix))
}

fn registry(field: &Field<'_>) -> Registry {
    let section = field.section(&KEYS);
    if KEYS.iter().all(|key| section.get(key).node().is_none()) {
        section.report_none_of(&KEYS, FieldError::new("is empty", "Give mirrors, ca or caFile."));
    }
    let listed = section.get("mirrors");
    // An empty list is how a node does without its group's mirrors.
    let has_none = listed.node().is_none_or(|node| match &node.value {
        Value::List(items) => items.is_empty(),
        _ => false,
    });
    let mirrors = if has_none { Vec::new() } else { one_or_more(&listed, MIRROR_FIX, mirror) };
    // containerd ignores a file that has a table twice.
    if BTreeSet::from_iter(&mirrors).len() < mirrors.len() {
        listed.report(FieldError::new("has a mirror twice", "Keep one of the two."));
    }
    if mirrors.iter().any(|url| url.scheme() == "http" && !is_loopback(url)) {
        listed.warn(FieldError::new(
            "has a plain http:// mirror, so anyone on the way can read logins and replace images",
            "Use https://, with ca for a private CA.",
        ));
    }
    let stated = section.get("fallback");
    let fallback = stated.node().is_none() || stated.boolean();
    if !fallback && has_none {
        stated.report(FieldError::new("is false, and there is no mirror", "Add one, or set true."));
    }
    let ca = section.get("ca").optional(certificates);
    let ca_file = section.get("caFile").optional(absolute_path);
    Registry { mirrors, fallback, ca, ca_file }
}

/// It may hold a password, and so is never quoted.
fn mirror(text: &str) -> Result<Url, FieldError> {
    if text.contains('@') {
        return Err(FieldError::new(
            "has a login, which containerd does not read there",
            LOGIN_FIX,
        ));
    }
    let text = text.trim();
    let with_scheme = if text.contains("://") { text.into() } else { format!("https://{text}") };
    let is_plain = |url: &Url| {
        let has_host = |host: Host<&str>| match host {
            Host::Domain(name) => is_dns_name(&name.replace('_', "x")),
            Host::Ipv4(_) | Host::Ipv6(_) => true,
        };
        matches!(url.scheme(), "http" | "https")
            && url.host().is_some_and(has_host)
            && url.query().or(url.fragment()).is_none()
            && !text.contains(|c: char| c.is_whitespace() || c == ',')
    };
    let url = Url::parse(with_scheme.trim_end_matches('/')).ok().filter(is_plain);
    url.ok_or_else(|| FieldError::new("is not one plain https:// or http:// URL", MIRROR_FIX))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        _ => url.domain() == Some("localhost"),
    }
}

/// Takes PEM however YAML has folded its lines, or PEM in base64, and gives only its certificates.
fn certificates(text: &str) -> Result<String, FieldError> {
    let text = crate::cluster::decode_ca(text).unwrap_or(text.to_owned());
    if text.contains("PRIVATE KEY") {
        return Err(FieldError::new("holds a private key", "Give the CA's certificate alone."));
    }
    let tidy = |block: &str| {
        let packed: String = block.split_once(END)?.0.split_whitespace().collect();
        let der = BASE64_STANDARD.decode(packed).ok().filter(|der| is_whole(der))?;
        let lines: String =
            der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        Some(format!("{BEGIN}\n{lines}{END}\n"))
    };
    match text.split(BEGIN).skip(1).map(tidy).collect::<Option<String>>() {
        Some(pem) if pem.is_empty() => Err(FieldError::new(
            "is not a PEM certificate",
            format!("Paste the text from {BEGIN} on, or give a path in caFile."),
        )),
        Some(pem) => Ok(pem),
        None => Err(FieldError::new("has a certificate that is not whole", "Paste it again.")),
    }
}

/// Whether it has the length that its DER header states, which it lacks once a line is lost.
fn is_whole(der: &[u8]) -> bool {
    match der {
        [0x30, 0x81, length, body @ ..] => body.len() == usize::from(*length),
        [0x30, 0x82, high, low, body @ ..] => {
            body.len() == usize::from(u16::from_be_bytes([*high, *low]))
        }
        _ => false,
    }
}
