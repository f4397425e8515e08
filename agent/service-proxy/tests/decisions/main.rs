//! From the API's objects to what a cut-off node does with them.
#![allow(clippy::unwrap_used)]

mod dns;
mod handover;
mod routes;
mod saving;
mod shop;
