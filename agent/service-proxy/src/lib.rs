//! Services on a node that cannot reach the API server, as pure functions.
//!
//! A hub sends the node a [`catalog`] of the cluster's Services and endpoints. With what the node can
//! still [`reach`], that gives a [`plan`], which [`nftables`] turns into a script, and the answers
//! of [`dns`]. [`handover`] says when kube-proxy takes over again, and [`saving`] when to write the
//! catalog to the disk.

pub mod api;
pub mod catalog;
pub mod dns;
pub mod handover;
pub mod nftables;
pub mod plan;
pub mod reach;
pub mod saving;
pub mod site;
pub mod site_part;
