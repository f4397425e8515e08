//! Keeps the kernel's tables equal to the rules, whoever else changes them.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use host::netlink::nftables::{TableMonitor, generation};
use model::{Problem, Result, paths};
use netpol::nftables::{BridgePorts, HostRules, Ruleset};
use netpol::rules::Rules;
use tokio::sync::{Mutex, Notify};
use tokio::time::sleep;

use crate::state::FirewallState;
use crate::unverified;

/// Changes that come within this time of a transaction share the next one.
const BATCH_TIME: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(5);

pub struct Enforcer<'a> {
    state: &'a FirewallState,
    monitor: TableMonitor,
    /// `None` while the kernel may have anything.
    applied: Mutex<Option<Ruleset>>,
    is_in_doubt: Notify,
    /// Somebody else may have changed the tables since the open connections were last listed.
    may_have_had_gap: Cell<bool>,
    failure: RefCell<Option<Problem>>,
}

impl<'a> Enforcer<'a> {
    pub async fn new(state: &'a FirewallState) -> Result<Self> {
        let monitor = TableMonitor::subscribe(paths::POLICY_TABLE)?;
        let has_lost_tables =
            state.has_rules.get() && !host::nftables::has_table(paths::POLICY_TABLE).await;
        Ok(Self {
            state,
            monitor,
            applied: Mutex::default(),
            is_in_doubt: Notify::new(),
            may_have_had_gap: Cell::new(has_lost_tables),
            failure: RefCell::default(),
        })
    }

    pub fn failure(&self) -> Option<Problem> {
        self.failure.borrow().clone()
    }

    /// When this succeeds, no pod is more open than the rules say. If the kernel refuses them, the
    /// isolated pods are closed, and [`Self::failure`] says why.
    pub async fn sync(&self) -> Result<()> {
        let mut applied = self.applied.lock().await;
        let Err(problem) = self.apply(&mut applied, self.ruleset(Ruleset::new)).await else {
            self.failure.take();
            return Ok(());
        };
        if self.failure.replace(Some(problem.clone())).is_none() {
            tracing::warn!("{}", problem.one_line());
            self.is_in_doubt.notify_one();
        }
        let closed = self.apply(&mut applied, self.ruleset(Ruleset::closed)).await;
        if closed.is_err() {
            // Our chains in iptables let the tunnel past the owner's default, and rely on this.
            run_all(self.with_host_rules(false, |host| host.scripts()).into()).await?;
        }
        closed
    }

    fn ruleset(&self, build: fn(&Rules, &BridgePorts) -> Ruleset) -> Ruleset {
        let leases = self.state.leases.borrow();
        let unknown = self.state.unknown_ports.borrow().clone();
        let pods =
            build(&self.state.rules.borrow(), &BridgePorts { pods: leases.endpoints(), unknown });
        self.with_host_rules(true, |host| pods.with_host(host))
    }

    fn with_host_rules<T>(&self, logs: bool, make: impl FnOnce(&HostRules) -> T) -> T {
        make(&HostRules {
            settings: &self.state.settings,
            services: &self.state.host_services.borrow(),
            groups: &self.state.rules.borrow().security_groups,
            self_test: self.state.leases.borrow().self_test_address(),
            unverified: &self.state.unverified.borrow().callers,
            logs,
        })
    }

    async fn apply(&self, applied: &mut Option<Ruleset>, wanted: Ruleset) -> Result<()> {
        let mut before = generation()?;
        if self.have_others_changed_tables()? {
            *applied = None;
        }
        if let Some(applied_before) = applied.take() {
            let transactions = wanted.since(&applied_before);
            let count = transactions.len();
            // Somebody else's change may have come in between, which a replacement undoes.
            if run_all(transactions).await.is_ok() && self.were_alone(before, count, count)? {
                *applied = Some(wanted);
                return Ok(());
            }
            before = generation()?;
            self.have_others_changed_tables()?;
        }
        let transactions = wanted.whole();
        let count = transactions.len();
        run_all(transactions).await?;
        if self.were_alone(before, count, 1)? {
            *applied = Some(wanted);
        }
        if self.may_have_had_gap.get() {
            self.is_in_doubt.notify_one();
        }
        Ok(())
    }

    /// Since the last look, for a time in which we have made no transaction.
    fn have_others_changed_tables(&self) -> Result<bool> {
        let have_changed = !self.monitor.take_changes()?.are_none();
        self.may_have_had_gap.update(|so_far| so_far || have_changed);
        Ok(have_changed)
    }

    /// Whether nobody else has changed the tables since the generation `before`. We have made so many
    /// `transactions` since, of which so many were `on_tables`.
    fn were_alone(&self, before: u32, transactions: usize, on_tables: usize) -> Result<bool> {
        let changes = self.monitor.take_changes()?;
        let were_alone = if changes.some_are_lost {
            generation()?.wrapping_sub(before) as usize == transactions
        } else {
            changes.transactions <= on_tables
        };
        self.may_have_had_gap.update(|so_far| so_far || !were_alone);
        Ok(were_alone)
    }

    /// A failure leaves it for the next time.
    async fn list_open_connections_after_gap(&self) {
        if self.may_have_had_gap.take()
            && let Err(problem) = unverified::add_open_connections(self.state).await
        {
            tracing::warn!("{}", problem.one_line());
            self.may_have_had_gap.set(true);
        }
    }

    /// Fails if the tables can no longer be watched.
    pub async fn run(&self) -> Result<()> {
        let mut rules = self.state.rules.subscribe();
        let mut leases = self.state.leases.subscribe();
        let mut unknown_ports = self.state.unknown_ports.subscribe();
        let mut host_services = self.state.host_services.subscribe();
        let mut unverified = self.state.unverified.subscribe();
        loop {
            let has_failed = self.failure.borrow().is_some();
            tokio::select! {
                _ = rules.changed() => {}
                _ = leases.changed() => {}
                _ = unknown_ports.changed() => {}
                _ = host_services.changed() => {}
                _ = unverified.changed() => {}
                () = self.is_in_doubt.notified() => {}
                () = sleep(RETRY), if has_failed => {}
                activity = self.monitor.activity() => {
                    activity?;
                    let mut applied = self.applied.lock().await;
                    if !self.have_others_changed_tables()? {
                        continue;
                    }
                    tracing::info!("restoring the firewall's tables, which another process has changed");
                    *applied = None;
                }
            }
            rules.mark_unchanged();
            leases.mark_unchanged();
            // `sync` has logged and kept the reason.
            if self.sync().await.is_ok() {
                self.list_open_connections_after_gap().await;
            }
            sleep(BATCH_TIME).await;
        }
    }
}

async fn run_all(transactions: Vec<String>) -> Result<()> {
    for script in transactions {
        host::nftables::apply(script).await?;
    }
    Ok(())
}
