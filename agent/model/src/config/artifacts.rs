//! The `artifacts` block: where the node's software comes from, and which version.

use super::Artifacts;
use super::reader::Field;
use super::values::absolute_path;
use crate::diagnostic::FieldError;
use crate::{Problem, VersionRequest};

pub fn read(field: &Field<'_>) -> (Artifacts, Option<VersionRequest>) {
    let section = field.section(&["manifest", "bundle", "kubernetesVersion"]);
    let version = section.get("kubernetesVersion").optional(|text| {
        text.parse().map_err(|Problem { fix, .. }| FieldError::new("is not a version", fix))
    });
    let manifest = section.get("manifest").optional(manifest_location);
    let source = match (manifest, section.get("bundle").optional(absolute_path)) {
        (None, None) => Artifacts::Published,
        (Some(url), None) => Artifacts::Manifest(url),
        (None, Some(path)) => Artifacts::Bundle(path),
        (Some(_), Some(_)) => {
            field.report(FieldError::new("has both manifest and bundle", "Keep one of the two."));
            Artifacts::Published
        }
    };
    (source, version)
}

/// The manifest says what root will run, so it must not be fetched over plain HTTP.
pub fn manifest_location(text: &str) -> Result<String, FieldError> {
    if text.starts_with('/') {
        return absolute_path(text);
    }
    if let Some(path) = text.strip_prefix("file://") {
        return absolute_path(path);
    }
    match url::Url::parse(text) {
        Ok(url) if url.scheme() == "https" && !url.authority().contains('@') => Ok(url.into()),
        _ => Err(FieldError::new(
            "is not a plain https:// URL or a path",
            "Give the address of your copy of manifest.yaml.",
        )),
    }
}
