//! Open ports, members of firewalld's zone `trusted`, and the policy of iptables' chain FORWARD.

use host::firewall::{self, OpenPorts, Trusted};
use host::iptables;
use model::Result;
use model::facts::Firewall;
use model::ledger::Prior;
use model::resource::{Observed, Resource};
use tokio::sync::OnceCell;

use super::context::HostContext;
use crate::services::cleanup::warn_on_failure;

const ACCEPT: &str = "ACCEPT";

/// The firewall's tools are slow to start, so each is asked once. A machine has one firewall.
#[derive(Default)]
pub struct Listing {
    ports: OnceCell<OpenPorts>,
    trusted: OnceCell<Trusted>,
}

impl Listing {
    pub async fn observe_port(&self, firewall: Firewall, ports: &str) -> Observed {
        let open = self.ports.get_or_init(|| OpenPorts::of(firewall)).await;
        Observed::present_if(open.include(ports))
    }

    pub async fn observe_trust(&self, member: &str) -> Observed {
        Observed::present_if(self.trusted.get_or_init(Trusted::look_up).await.includes(member))
    }
}

pub async fn apply_port(
    context: &HostContext,
    resource: &Resource,
    firewall: Firewall,
    ports: &str,
) -> Result<()> {
    let displaced = firewall::displaced(firewall, ports).await?;
    let prior =
        if displaced.is_empty() { Prior::Absent } else { Prior::FirewallRules { displaced } };
    context.claim(resource, prior).await?;
    firewall::open(firewall, ports).await
}

pub async fn revert_port(rule: &str, prior: &Prior) -> Result<()> {
    let displaced = match prior {
        Prior::FirewallRules { displaced } => displaced.join("\n"),
        _ => String::new(),
    };
    firewall::close(rule, &displaced).await
}

pub async fn apply_trust(context: &HostContext, resource: &Resource, member: &str) -> Result<()> {
    let scope = Trusted::look_up().await.scope_with(member);
    let prior = scope.map_or(Prior::Absent, |scope| Prior::Trusted { scope: scope.into() });
    context.claim(resource, prior).await?;
    firewall::trust(member).await
}

pub async fn revert_trust(member: &str, prior: &Prior) -> Result<()> {
    let scope = match prior {
        Prior::Trusted { scope } => Some(scope.as_str()),
        _ => None,
    };
    firewall::distrust(member, scope).await
}

pub async fn observe_policy() -> Observed {
    iptables::forward_policy().await.map_or(Observed::Absent, Observed::Value)
}

/// The policy cannot be read until iptables is installed, and may then turn out to be right.
pub async fn apply_policy(context: &HostContext, resource: &Resource) -> Result<bool> {
    let prior = match iptables::forward_policy().await {
        Some(policy) if policy == ACCEPT => return Ok(false),
        Some(policy) => Prior::FirewallPolicy { policy },
        None => Prior::Absent,
    };
    context.claim(resource, prior).await?;
    iptables::set_forward_policy(ACCEPT).await?;
    Ok(true)
}

pub async fn revert_policy(prior: &Prior) {
    if let Prior::FirewallPolicy { policy } = prior {
        warn_on_failure(iptables::set_forward_policy(policy).await);
    }
}
