//! The blocks for closed networks: `proxy` and `artifacts`.

use super::reader::Field;
use super::{Artifacts, FieldError};
use crate::Secret;
use crate::proxy::{self, Proxy};

/// In a proxy's place, this word says that there is none.
pub const DIRECT: &str = "direct";

pub fn proxy(field: &Field<'_>, has_overlay: bool) -> Option<Proxy> {
    let section = field.section(&["https", "http", "noProxy", "caFile"]);
    let https = section.get("https").optional(url).flatten();
    if has_overlay && https.as_ref().is_some_and(|url| url.expose().starts_with("https:")) {
        section.get("https").report(FieldError::new(
            "is a proxy that speaks TLS itself, which the overlay cannot use",
            "Give its http:// port.",
        ));
    }
    let http = section.get("http").optional(url).unwrap_or_else(|| https.clone());
    let list = section.get("noProxy");
    let is_one_line = list.node().is_some_and(|node| node.text().is_some());
    let mut no_proxy = Vec::new();
    for item in if is_one_line { vec![list] } else { list.items() } {
        let entries = item.text().unwrap_or_default().split(',').map(str::trim);
        no_proxy.extend(entries.filter(|one| !one.is_empty()).filter_map(|one| {
            item.accept(proxy::exemption(one).ok_or_else(|| {
                let cause = format!("{one:?} is not a name, a domain, an address or a CIDR");
                FieldError::new(cause, "Write it like .corp.example or 10.0.0.0/8.")
            }))
        }));
    }
    let mut seen = std::collections::BTreeSet::new();
    no_proxy.retain(|one| seen.insert(one.clone()));
    let ca_file = section.get("caFile").optional(absolute);
    Some(Proxy { https, http, no_proxy, ca_file })
        .filter(|proxy| *proxy != Proxy::default() || section.get("https").node().is_some())
}

/// It may hold a password, and so is never quoted.
fn url(text: &str) -> Result<Option<Secret>, FieldError> {
    if text == DIRECT {
        return Ok(None);
    }
    let url = url::Url::parse(&proxy::with_scheme(text)).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https")
            // The redactor knows a password by the scheme before it.
            && (text.contains("://") || !text.contains('@'))
            && !text.contains(char::is_whitespace)
            && url.path() == "/"
            && url.query().or(url.fragment()).is_none()
    });
    let url = url.ok_or_else(|| {
        FieldError::new(
            "is not the address of an HTTP proxy",
            "Write it like http://user:password@proxy:3128, here or in HTTPS_PROXY, with spaces and / ? # in a password percent-encoded.",
        )
    })?;
    // curl takes a proxy with no port to be at 1080.
    let port = url.port_or_known_default().unwrap_or_default();
    Ok(Some(Secret::new(format!("{}:{port}", &url[..url::Position::AfterHost]))))
}

pub fn absolute(text: &str) -> Result<String, FieldError> {
    let is_plain = text.starts_with('/') && !text.contains(char::is_control);
    is_plain.then(|| text.to_owned()).ok_or_else(|| {
        FieldError::new(
            format!("{text:?} is not an absolute path"),
            "Give the file's path on the node.",
        )
    })
}

pub fn artifacts(field: &Field<'_>) -> Artifacts {
    let section = field.section(&["manifest", "bundle"]);
    let manifest = section.get("manifest").optional(manifest_place);
    match (manifest, section.get("bundle").optional(absolute)) {
        (None, None) => Artifacts::Published,
        (Some(url), None) => Artifacts::Manifest(url),
        (None, Some(path)) => Artifacts::Bundle(path),
        (Some(_), Some(_)) => {
            field.report(FieldError::new("has both manifest and bundle", "Keep one of the two."));
            Artifacts::Published
        }
    }
}

/// The manifest says what root will run, so it must not come in the clear.
pub fn manifest_place(text: &str) -> Result<String, FieldError> {
    if let Some(path) = text.strip_prefix("file://").or(text.starts_with('/').then_some(text)) {
        return absolute(path);
    }
    let url = url::Url::parse(text).ok();
    let url = url.filter(|url| url.scheme() == "https" && !url.authority().contains('@'));
    url.map(String::from).ok_or_else(|| {
        FieldError::new(
            "is not a plain https:// URL or a path",
            "Give the address of your copy of manifest.yaml.",
        )
    })
}
