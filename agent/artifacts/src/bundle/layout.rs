//! The names of a bundle's members.

use model::Digest;

pub const INDEX: &str = "bundle.json";

pub fn member(digest: &Digest) -> String {
    format!("sha256/{digest}")
}
