//! Our chains in iptables, and the policy of `FORWARD` that release 0.1 has opened.

use host::{chains, iptables};
use model::Result;
use model::firewall::chains::Chains;
use model::ledger::Prior;
use model::resource::{Id, Observed, Resource};

use super::context::HostContext;
use crate::services::cleanup::warn_on_failure;

pub async fn observe(wanted: &Chains) -> Observed {
    Observed::Outstanding(chains::lacks(wanted).await)
}

pub async fn apply(context: &HostContext, resource: &Resource, wanted: &Chains) -> Result<()> {
    context.claim(resource, Prior::Absent).await?;
    chains::apply(wanted).await
}

pub async fn revert(id: &Id, prior: &Prior) -> Result<()> {
    match prior {
        Prior::FirewallPolicy { policy } => {
            warn_on_failure(iptables::set_forward_policy(policy).await)
        }
        _ if *id == Id::chains() => chains::remove().await?,
        _ => {}
    }
    Ok(())
}
