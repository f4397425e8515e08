//! The effects that are particular to one service. A component names them on its resources, as a
//! probe, a hook or a cleanup, so that the code for a kind of resource need not know the service.

mod checkpoints;
pub(crate) mod cleanup;
pub(crate) mod hook;
pub(crate) mod probe;
pub(crate) mod self_test;
pub(crate) mod sessions;
pub(crate) mod torn_state;
