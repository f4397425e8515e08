//! The effects that are particular to one service. A component names them on its resources, as a
//! probe, a hook or a cleanup, so that the code for a kind of resource need not know the service.

pub(crate) mod cleanup;
pub(crate) mod hook;
pub(crate) mod probe;
pub(crate) mod sessions;
mod torn_state;
