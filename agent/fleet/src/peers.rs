//! `hub peers`, `hub revoke` and `hub allow`, with an administrator's credentials or a hub's.

use cluster::admin::Admin;
use cluster::overlay_peers::{PeerSummary, Records};
use model::Result;
use serde::Serialize;

#[derive(Serialize)]
pub struct PeerList {
    pub peers: Vec<PeerSummary>,
}

fn records(admin: &Admin) -> Records {
    Records::new(admin.client.clone())
}

pub async fn list(admin: &Admin) -> Result<PeerList> {
    Ok(PeerList { peers: records(admin).summaries().await? })
}

/// A record's own name wins over a host name, since its Node may be gone.
async fn record_name(admin: &Admin, text: &str) -> Result<String> {
    if records(admin).list().await?.contains_key(text) {
        return Ok(text.to_owned());
    }
    admin.resolve_name(text).await
}

/// Gives what to tell the user.
pub async fn revoke(admin: &Admin, text: &str) -> Result<String> {
    let name = record_name(admin, text).await?;
    let is_hub = records(admin).hubs().await?.contains_key(&name);
    records(admin).revoke(&name).await?;
    Ok(if is_hub {
        format!("{name} is retired, and the nodes forget it. Stop it if it still runs.")
    } else {
        format!(
            "{name} is revoked. Withdraw its activation or certificate too, or it can join under another name."
        )
    })
}

/// Gives what to tell the user.
pub async fn allow(admin: &Admin, text: &str) -> Result<String> {
    let name = record_name(admin, text).await?;
    records(admin).allow(&name).await?;
    Ok(format!("{name} may enrol again. A machine that was removed needs `nodegraft init`."))
}
