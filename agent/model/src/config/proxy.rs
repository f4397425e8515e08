//! The `proxy` block.

use std::collections::BTreeSet;

use super::reader::Field;
use super::values::absolute_path;
use crate::Secret;
use crate::diagnostic::FieldError;
use crate::proxy::{self, DIRECT, Proxy};

pub fn read(field: &Field<'_>, has_overlay: bool) -> Option<Proxy> {
    let section = field.section(&["https", "http", "noProxy", "caFile"]);
    let https = section.get("https").optional(url).flatten();
    if has_overlay && https.as_ref().is_some_and(|url| url.expose().starts_with("https:")) {
        section.get("https").report(FieldError::new(
            "is a proxy that speaks TLS itself, which the overlay cannot use",
            "Give its http:// port.",
        ));
    }
    let http = section.get("http").optional(url).unwrap_or_else(|| https.clone());
    let no_proxy = no_proxy(section.get("noProxy"));
    let ca_file = section.get("caFile").optional(absolute_path);
    let proxy = Proxy { https, http, no_proxy, ca_file };
    if proxy == Proxy::default() && section.get("https").node().is_none() {
        return None;
    }
    Some(proxy)
}

/// Takes a list, or one line with commas as in `NO_PROXY`.
fn no_proxy(field: Field<'_>) -> Vec<String> {
    let is_one_line = field.node().is_some_and(|node| node.text().is_some());
    let items = if is_one_line { vec![field] } else { field.items() };
    let mut exemptions = Vec::new();
    let mut seen = BTreeSet::new();
    for item in items {
        let entries = item.text().unwrap_or_default().split(',').map(str::trim);
        for entry in entries.filter(|entry| !entry.is_empty()) {
            let Some(exemption) = proxy::exemption(entry) else {
                let cause = format!("{entry:?} is not a name, a domain, an address or a CIDR");
                item.report(FieldError::new(cause, "Write it like .corp.example or 10.0.0.0/8."));
                continue;
            };
            if seen.insert(exemption.clone()) {
                exemptions.push(exemption);
            }
        }
    }
    exemptions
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
