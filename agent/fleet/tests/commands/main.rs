//! The commands that go through the cluster, against a fake API server.
#![allow(clippy::unwrap_used)]

mod fake;
mod nodes;
mod rollout;
