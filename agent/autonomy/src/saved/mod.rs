//! The node's copy of its pods, and of the objects that kubelet needs to start them.

mod key;
mod mirror;
mod objects;
mod store;
mod volumes;
mod watch;

pub use self::key::{Key, Kind};
pub use self::mirror::Mirror;
pub use self::objects::items;
pub use self::store::Store;
pub(crate) use self::watch::follow;
