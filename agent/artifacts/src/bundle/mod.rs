//! A bundle is a `.tar.gz`: its index, then each file under its digest, then nodegraft itself. A node
//! empties it into its cache, where every verb finds what it would otherwise download.

mod pack;
mod unpack;

use model::Digest;

pub use self::pack::{PackOptions, PackageFiles, PackageSource, pack};
pub use self::unpack::{last_index, unpack};

const INDEX: &str = "bundle.json";

fn member(digest: &Digest) -> String {
    format!("sha256/{digest}")
}
