//! `nodegraft-autonomy.service`. While the API server answers, it keeps a copy of the node's pods and
//! of what they use, and is in nobody's way. In an outage it serves that copy to kubelet.

mod adapters;
mod clock;
mod kubelet;
pub mod link;
mod outage;
pub mod saved;
pub mod service;
mod services;
pub mod stand_in;
mod status;
