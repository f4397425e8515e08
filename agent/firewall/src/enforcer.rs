//! Keeps the kernel's tables equal to the rules, whoever else changes them.

use std::cell::RefCell;
use std::time::Duration;

use host::netlink::nftables::{TableMonitor, generation};
use model::{Problem, Result, paths};
use netpol::nftables::Ruleset;
use netpol::rules::Rules;
use tokio::sync::{Mutex, Notify};
use tokio::time::sleep;

use crate::state::FirewallState;

/// Changes that come within this time of a transaction share the next one.
const BATCH_TIME: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(5);

pub struct Enforcer<'a> {
    state: &'a FirewallState,
    monitor: TableMonitor,
    /// `None` while the kernel may have anything.
    applied: Mutex<Option<Ruleset>>,
    is_in_doubt: Notify,
    failure: RefCell<Option<Problem>>,
}

impl<'a> Enforcer<'a> {
    pub fn new(state: &'a FirewallState) -> Result<Self> {
        Ok(Self {
            state,
            monitor: TableMonitor::subscribe(paths::POLICY_TABLE)?,
            applied: Mutex::default(),
            is_in_doubt: Notify::new(),
            failure: RefCell::default(),
        })
    }

    pub fn failure(&self) -> Option<Problem> {
        self.failure.borrow().clone()
    }

    /// When this succeeds, no pod is more open than the rules say. If the kernel refuses them, the
    /// isolated pods are closed.
    pub async fn sync(&self) -> Result<()> {
        let mut applied = self.applied.lock().await;
        let wanted = self.ruleset(&self.state.rules.borrow());
        let Err(problem) = self.apply(&mut applied, wanted).await else {
            self.failure.take();
            return Ok(());
        };
        if self.failure.replace(Some(problem.clone())).is_none() {
            tracing::warn!("{}", problem.one_line());
            self.is_in_doubt.notify_one();
        }
        let closed = self.ruleset(&self.state.rules.borrow().without_allows());
        self.apply(&mut applied, closed).await
    }

    fn ruleset(&self, rules: &Rules) -> Ruleset {
        Ruleset::new(rules, &self.state.leases.borrow().endpoints())
    }

    async fn apply(&self, applied: &mut Option<Ruleset>, wanted: Ruleset) -> Result<()> {
        let before = generation()?;
        let is_changed = self.monitor.take_change()?;
        let script = match applied.take() {
            Some(applied) if !is_changed => wanted.since(&applied),
            _ => wanted.whole(),
        };
        if !script.is_empty() {
            if let Err(problem) = host::nftables::apply(script).await {
                // A flush that has come in between fails a script that only adds to the tables.
                if !self.monitor.take_change()? {
                    return Err(problem);
                }
                host::nftables::apply(wanted.whole()).await?;
            }
            // Our own notifications may have crowded out those of another transaction.
            self.monitor.take_change()?;
            if generation()? != before.wrapping_add(1) {
                self.is_in_doubt.notify_one();
                return Ok(());
            }
        }
        *applied = Some(wanted);
        Ok(())
    }

    /// Fails if the tables can no longer be watched.
    pub async fn run(&self) -> Result<()> {
        let mut rules = self.state.rules.subscribe();
        let mut leases = self.state.leases.subscribe();
        loop {
            let has_failed = self.failure.borrow().is_some();
            tokio::select! {
                _ = rules.changed() => {}
                _ = leases.changed() => {}
                () = self.is_in_doubt.notified() => {}
                () = sleep(RETRY), if has_failed => {}
                activity = self.monitor.activity() => {
                    activity?;
                    let mut applied = self.applied.lock().await;
                    if !self.monitor.take_change()? {
                        continue;
                    }
                    tracing::debug!("restoring the firewall's tables, which another process may have changed");
                    *applied = None;
                }
            }
            rules.mark_unchanged();
            leases.mark_unchanged();
            // `sync` has logged and kept the reason.
            let _ = self.sync().await;
            sleep(BATCH_TIME).await;
        }
    }
}
