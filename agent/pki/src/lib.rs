//! Reads and checks certificates and private keys. No other crate parses PEM or X.509.

mod certificate;
mod key;
mod trust;

pub use self::certificate::{Certificate, der_chain, share_a_key};
pub use self::key::{KeyError, SigningKey, has_matching_key, private_key};
pub use self::trust::{error_kind, root_store, verify_server};
