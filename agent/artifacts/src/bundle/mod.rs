//! A bundle is a `.tar.gz`: its index, then each file under its digest, then nodegraft itself. A node
//! empties it into its cache, where every verb finds what it would otherwise download.

mod layout;
mod pack;
mod unpack;

pub use self::pack::{PackOptions, PackageFiles, PackageSource, pack};
pub use self::unpack::{last_index, unpack};
