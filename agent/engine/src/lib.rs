//! Takes a machine to a goal. Each layer imports only from those before it:
//!
//! 1. [`state`]: what is saved on the machine, and the locks.
//! 2. [`resources`]: how each kind of resource is observed, applied and reverted.
//! 3. [`discover`]: finds the inputs, from the machine, AWS, the cluster and the hub.
//! 4. [`reconcile`]: the one reconciler, which every verb calls with inputs and a policy.
//! 5. [`health`]: the checks of a node.
//! 6. [`ops`]: the verbs, which reach the machine only through [`ops::Platform`].
//! 7. [`linux`]: that platform.

// The engine's futures stay on the thread that has made them.
#![allow(async_fn_in_trait)]

pub mod discover;
pub mod health;
pub mod linux;
pub mod ops;
pub mod reconcile;
pub mod resources;
mod services;
pub mod state;
