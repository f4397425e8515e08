//! The hub's decisions, on a fake Kubernetes API and a fake VPC, with paused time.
//!
//! The wall clock is not paused. A test in which a stored time has to be old edits that time.
#![allow(clippy::unwrap_used)]

mod backoff;
mod broadcast;
mod check_on_request;
mod checks;
mod discovery;
mod election;
mod enrolment;
mod formats;
mod gateway;
mod gc;
mod holding;
mod ipam;
mod limits;
mod policy;
mod pools;
mod relay;
mod reload;
mod restore;
mod restore_plan;
mod resuming;
mod revocation;
mod services;
mod support;
