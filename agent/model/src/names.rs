//! Kubernetes' rules for names.

/// An annotation with the host name as it is, and a label with as much of it as a label can hold.
pub const HOSTNAME: &str = "nodegraft.io/hostname";

pub fn is_dns_name(text: &str) -> bool {
    let label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    text.len() <= 253 && text.split('.').all(label)
}

/// `kind` is the prefix, such as `rtb`.
pub fn is_ec2_id(kind: &str, text: &str) -> bool {
    let digits = text.strip_prefix(kind).and_then(|rest| rest.strip_prefix('-'));
    let is_hex = |digits: &str| digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    digits.is_some_and(|digits| digits.len() >= 8 && is_hex(digits))
}

/// Whether a person who types `text` means this host: in any case, with or without its domain.
pub fn means_host(text: &str, hostname: &str) -> bool {
    let short = hostname.split('.').next().unwrap_or_default();
    !text.is_empty() && [hostname, short].iter().any(|form| form.eq_ignore_ascii_case(text))
}

/// EKS's rule.
pub fn is_cluster_name(text: &str) -> bool {
    text.len() <= 100
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
}
