//! The planner, against a cluster in memory.
#![allow(clippy::unwrap_used)]

mod rules;
mod simulation;
mod world;
