//! `hub peers`, `hub revoke` and `hub allow`, which work wherever a hub's credentials do.

use cluster::overlay_peers::{PeerSummary, Records};
use model::Result;
use model::config::HubConfig;
use net::ProxyConfig;
use serde::Serialize;

#[derive(Serialize)]
pub struct PeerList {
    pub peers: Vec<PeerSummary>,
}

pub async fn list(config: &HubConfig, proxy: &ProxyConfig) -> Result<PeerList> {
    Ok(PeerList { peers: Records::open(config, proxy).await?.summaries().await? })
}

/// Gives what to tell the user.
pub async fn revoke(config: &HubConfig, proxy: &ProxyConfig, name: &str) -> Result<String> {
    Records::open(config, proxy).await?.revoke(name).await?;
    Ok(format!(
        "{name} is revoked. Withdraw its activation or certificate too, or it can join under another name."
    ))
}

/// Gives what to tell the user.
pub async fn allow(config: &HubConfig, proxy: &ProxyConfig, name: &str) -> Result<String> {
    Records::open(config, proxy).await?.allow(name).await?;
    Ok(format!("{name} may enrol again. A machine that was removed needs `nodegraft init`."))
}
