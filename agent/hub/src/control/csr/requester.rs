//! Who has filed a CSR. Only what the API server says of that is trusted.

use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec;
use model::Result;
use model::pool::HubPool;

use crate::control::denial::denied;

/// `None` unless it is a node.
pub fn node_name(csr: &CertificateSigningRequestSpec) -> Option<&str> {
    if !csr.groups.iter().flatten().any(|group| group == "system:nodes") {
        return None;
    }
    csr.username.as_deref()?.strip_prefix("system:node:")
}

pub fn check_may_join(csr: &CertificateSigningRequestSpec, pool: &HubPool) -> Result<()> {
    let roles = csr.extra.iter().filter_map(|extra| extra.get("canonicalArn")).flatten();
    let principals: Vec<_> =
        csr.groups.iter().flatten().chain(roles).map(|name| without_role_path(name)).collect();
    let is_requester = |allowed: &String| principals.contains(&without_role_path(allowed));
    if pool.allow.is_empty() || pool.allow.iter().any(is_requester) {
        return Ok(());
    }
    Err(denied(
        format!("the pool {} is not open to {}", pool.name, principals.join(", ")),
        "Add one of those to the pool's `allow` in the hub's configuration.",
    ))
}

/// EKS names a role without its path.
fn without_role_path(principal: &str) -> String {
    match principal.split_once(":role/") {
        Some((account, role)) => {
            format!("{account}:role/{}", role.rsplit('/').next().unwrap_or(role))
        }
        None => principal.to_owned(),
    }
}
