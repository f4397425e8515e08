//! The table `nodegraft-services` in the kernel, and the tracked connections that it outdates.

use host::netlink::conntrack;
use host::netlink::nftables::TableMonitor;
use model::{Result, paths};
use service_proxy::nftables;
use service_proxy::plan::{Flow, Host, Plan};

use super::node::own_networks;

pub struct Table {
    monitor: TableMonitor,
    /// `None` while the kernel may have anything.
    applied: Option<String>,
}

impl Table {
    pub fn new() -> Result<Self> {
        Ok(Self { monitor: TableMonitor::subscribe(paths::SERVICES_TABLE)?, applied: None })
    }

    /// Whether the kernel has the last plan that was set, and nobody has changed it.
    pub fn is_intact(&mut self) -> bool {
        if !self.monitor.take_changes().is_ok_and(|changes| changes.are_none()) {
            self.applied = None;
        }
        self.applied.is_some()
    }

    pub async fn set(&mut self, plan: &Plan, host: &Host) -> Result<()> {
        let script = nftables::script(plan, host);
        if self.is_intact() && self.applied.as_ref() == Some(&script) {
            return Ok(());
        }
        self.applied = None;
        host::nftables::apply(script.clone()).await?;
        let is_alone = self.monitor.take_changes()?.transactions <= 1;
        let addresses = Vec::from_iter(own_networks().iter().map(|network| network.addr()));
        forget(|flow| plan.is_stale(flow, &addresses))?;
        self.applied = is_alone.then_some(script);
        Ok(())
    }
}

/// Open connections go on, since the kernel has their translation.
pub async fn remove() -> Result<()> {
    host::nftables::remove_tables(&[paths::SERVICES_TABLE]).await?;
    forget(Flow::needs_table)
}

fn forget(is_stale: impl Fn(&Flow) -> bool) -> Result<()> {
    conntrack::forget_chosen(|tracked| {
        let conntrack::Tracked { transport, to: dialled, led_to, is_answered } = *tracked;
        is_stale(&Flow { protocol: transport.into(), dialled, led_to, is_answered })
    })
}
