//! A tunnel's interface, routes and rules.

use host::tunnel;
use host::units::Unit;
use model::Result;
use model::ledger::Prior;
use model::resource::{Kind, Observed, Resource, Tunnel};

use super::context::HostContext;

pub async fn observe(wanted: &Tunnel) -> Result<Observed> {
    Ok(Observed::Outstanding(tunnel::lacks(wanted).await?))
}

pub async fn apply(context: &HostContext, resource: &Resource, wanted: &Tunnel) -> Result<bool> {
    context.claim(resource, Prior::Absent).await?;
    // The unit that the tunnel needs sets it up in the same way as it starts.
    for unit in resource.needs.iter().filter(|id| id.kind == Kind::Unit) {
        if Unit::look_up(&unit.name).await?.has_job() {
            return Ok(false);
        }
    }
    if tunnel::lacks(wanted).await?.is_empty() {
        return Ok(false);
    }
    tunnel::recreate_pods_outside(wanted.pod_cidr).await?;
    tunnel::prepare_node(wanted).await?;
    tunnel::restore_host_ports().await?;
    Ok(true)
}

pub async fn revert() -> Result<()> {
    tunnel::remove_node().await
}
