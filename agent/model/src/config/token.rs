//! `hybrid.bootstrapToken`, for any Kubernetes.

use super::reader::Field;
use super::yaml::Value;
use super::{Bootstrap, Provider, values};
use crate::diagnostic::FieldError;
use crate::{Digest, Secret};

const FIX: &str = "Copy it from `kubeadm token create --print-join-command`.";

pub fn read(field: &Field<'_>) -> Option<Provider> {
    let section = field.section(&["token", "tokenFile", "caCertHashes", "nodeName"]);
    let token = values::credential(&section, "token", FIX, bootstrap_token);
    let hashes = section.get("caCertHashes");
    let is_single = matches!(hashes.node().map(|node| &node.value), Some(Value::Scalar { .. }));
    let hashes = if is_single { vec![hashes] } else { hashes.items() };
    let ca_hashes: Vec<_> = hashes.iter().map(|hash| hash.required(FIX, ca_hash)).collect();
    let node_name = section.get("nodeName").optional(values::node_name);
    let ca_hashes = ca_hashes.into_iter().collect::<Option<_>>()?;
    Some(Provider::Token(Bootstrap { token: token?, ca_hashes, node_name }))
}

pub fn bootstrap_token(text: &str) -> Result<Secret, FieldError> {
    let text = text.trim();
    let valid = text.split('.').map(str::len).eq([6, 16])
        && text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'.'));
    if !valid {
        return Err(FieldError::new(
            "is not 6 lower-case letters or digits, a dot and 16 more",
            FIX,
        ));
    }
    Ok(Secret::new(text))
}

fn ca_hash(text: &str) -> Result<Digest, FieldError> {
    let text = text.trim().to_lowercase();
    let hash = text.strip_prefix("sha256:").and_then(Digest::parse);
    hash.ok_or_else(|| FieldError::new("is not sha256: and 64 hex digits", FIX))
}
