//! Refuses a node name under which another machine is running. Two kubelets with one name would both
//! run its pods.
//!
//! A clone can have its original's machine ID, host name, firmware UUID and credentials, so none of
//! those is compared. Two things tell the truth. A live kubelet renews the node's Lease every ten
//! seconds. And it puts its own boot ID into the Node's status as often, if it finds another there.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use artifacts::files;
use cluster::{Node, NodeClient};
use host::units::Unit;
use host::{interfaces, processes};
use jiff::Timestamp;
use model::config::Config;
use model::{Problem, Result, paths};

use super::discovered::Mode;
use super::uplink;
use crate::state::ClusterAccess;

/// Holds the name that this machine has claimed since it booted. A copy of the disk lacks it.
const CLAIM: &str = "/run/nodegraft/node-name";
/// A little more than the time between two of a kubelet's looks at its Node.
const STATUS_PERIOD: Duration = Duration::from_secs(12);

/// Checks that the name is free or this machine's already, and unless it is a dry run, binds the
/// identity to this machine.
pub async fn claim(access: &ClusterAccess, config: &Config, mode: Mode) -> Result<()> {
    let name = &access.identity.profile().node_name;
    if let Some(node) = access.node().filter(|node| node.reporting) {
        let machine = ThisMachine::detect(name)?;
        let cluster = Live { api: &access.api, name };
        if let Some(rival) = find_rival(&machine, Report::of(node), &cluster).await? {
            return Err(refusal(name, &rival, cluster.runs_kubelet().await?));
        }
    }
    if mode.is_dry_run() {
        return Ok(());
    }
    identity::bind_to_machine(&access.identity, config).await?;
    uplink::record()?;
    // It only saves the next run a wait.
    if let Err(problem) = files::write(Path::new(CLAIM), 0o600, name.as_bytes()) {
        tracing::debug!("{}", problem.one_line());
    }
    Ok(())
}

/// Whether another machine runs under the name. It takes no time where this machine's report has
/// stood for a while.
pub async fn has_rival(access: &ClusterAccess) -> Result<bool> {
    let Some(node) = access.node().filter(|node| node.reporting) else { return Ok(false) };
    let name = &access.identity.profile().node_name;
    let cluster = Live { api: &access.api, name };
    let machine = ThisMachine::detect(name)?;
    let rival = find_rival(&machine, Report::of(node), &cluster).await?;
    // Nobody is there to check, so an address that has just changed must not pass for a rival.
    Ok(rival.is_some_and(|rival| rival.boot_id != machine.boot_id))
}

struct ThisMachine {
    boot_id: String,
    addresses: Vec<IpAddr>,
    has_claimed_name: bool,
}

impl ThisMachine {
    fn detect(name: &str) -> Result<Self> {
        Ok(Self {
            boot_id: host::kernel::boot_id(),
            addresses: interfaces::networks()?.iter().map(|(_, network)| network.addr()).collect(),
            has_claimed_name: files::read(Path::new(CLAIM))?.as_deref() == Some(name.as_bytes()),
        })
    }

    /// The address tells apart containers on one kernel, and copies of a running virtual machine.
    fn has_written(&self, report: &Report) -> bool {
        report.boot_id == self.boot_id
            && report.address.is_none_or(|address| self.addresses.contains(&address))
    }
}

/// What the Node's status says of the machine that wrote it last.
#[derive(Debug, Clone, PartialEq)]
struct Report {
    boot_id: String,
    address: Option<IpAddr>,
    /// It means something only for a report of this machine's, which is by the same clock.
    age: Duration,
}

impl Report {
    fn of(node: &Node) -> Self {
        let age = node.status_time.map(|time| Timestamp::now().duration_since(time));
        Self {
            boot_id: node.info.boot_id.clone(),
            address: node.address,
            age: age.and_then(|age| age.try_into().ok()).unwrap_or_default(),
        }
    }
}

/// What takes time to find out.
trait Observer {
    async fn lease_is_renewed(&self) -> Result<bool>;
    /// Whether this machine has a kubelet that runs, or that systemd keeps starting.
    async fn runs_kubelet(&self) -> Result<bool>;
    /// The first report within `limit` that is `wanted`, the present one included.
    async fn await_report(
        &self,
        limit: Duration,
        wanted: impl Fn(&Report) -> bool,
    ) -> Option<Report>;
}

/// The report of another machine that is running under the name, if there is one.
async fn find_rival(
    machine: &ThisMachine,
    first: Report,
    observer: &impl Observer,
) -> Result<Option<Report>> {
    let is_ours = |report: &Report| machine.has_written(report);
    if is_ours(&first) {
        let remaining = STATUS_PERIOD.saturating_sub(first.age);
        if machine.has_claimed_name || remaining.is_zero() {
            return Ok(None);
        }
        // Two kubelets overwrite each other in turn, so it may only be this one's turn.
        return Ok(observer.await_report(remaining, |report| !is_ours(report)).await);
    }
    // A Node stays Ready for a while after its machine is gone.
    if !observer.lease_is_renewed().await? {
        return Ok(None);
    }
    if !observer.runs_kubelet().await? {
        return Ok(Some(first));
    }
    // After a reboot, the report of the earlier boot stands until kubelet has replaced it.
    if observer.await_report(STATUS_PERIOD, is_ours).await.is_some() {
        return Ok(observer.await_report(STATUS_PERIOD, |report| !is_ours(report)).await);
    }
    // With this boot's ID it is our kubelet, which reports an address that the machine has lost.
    let latest = observer.await_report(STATUS_PERIOD, |_| true).await.unwrap_or(first);
    Ok((latest.boot_id != machine.boot_id).then_some(latest))
}

struct Live<'a> {
    api: &'a NodeClient,
    name: &'a str,
}

impl Observer for Live<'_> {
    async fn lease_is_renewed(&self) -> Result<bool> {
        tracing::info!(
            "{} has reported before; checking that no other machine runs as it",
            self.name
        );
        self.api.lease_is_renewed().await
    }

    async fn runs_kubelet(&self) -> Result<bool> {
        let unit = Unit::look_up(paths::KUBELET_UNIT).await?;
        Ok(unit.is_running() || unit.is_starting() || processes::is_running("kubelet"))
    }

    async fn await_report(
        &self,
        limit: Duration,
        wanted: impl Fn(&Report) -> bool,
    ) -> Option<Report> {
        tracing::info!("watching which machine reports as {}", self.name);
        let watch = self.api.watch(|news| news.is_ok_and(|node| wanted(&Report::of(node))));
        tokio::time::timeout(limit, watch).await.ok().map(|node| Report::of(&node))
    }
}

fn refusal(name: &str, rival: &Report, runs_kubelet: bool) -> Problem {
    let origin = rival.address.map(|address| format!(" from {address}")).unwrap_or_default();
    let mut fix = String::new();
    if runs_kubelet {
        fix += "If this machine is the copy, first run `systemctl stop nodegraft kubelet` on it. ";
    }
    fix += "Give this machine its own host name or nodeName, with Roles Anywhere also its own \
            certificate, and on a copy of a node add --new-identity. Or stop the other one.";
    Problem::new(
        format!("another machine is running as the node {name}"),
        format!("its kubelet is still reporting{origin}, and two machines must not share a name"),
        fix,
    )
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const HERE: &str = "192.0.2.1";
    const THERE: &str = "192.0.2.2";

    fn report(boot_id: &str, address: &str) -> Report {
        Report { boot_id: boot_id.into(), address: address.parse().ok(), age: Duration::ZERO }
    }

    fn ours() -> Report {
        report("this boot", HERE)
    }

    fn theirs() -> Report {
        report("another boot", THERE)
    }

    /// A cluster whose Node shows each of `reports` for five seconds, and the last one for good.
    struct Scripted {
        reports: Vec<Report>,
        lease_is_renewed: bool,
        runs_kubelet: bool,
        has_claimed_name: bool,
        seconds: Cell<u64>,
    }

    fn showing(reports: &[Report]) -> Scripted {
        Scripted {
            reports: reports.to_vec(),
            lease_is_renewed: true,
            runs_kubelet: true,
            has_claimed_name: false,
            seconds: Cell::new(0),
        }
    }

    impl Scripted {
        async fn rival(&self) -> Option<Report> {
            let machine = ThisMachine {
                boot_id: ours().boot_id,
                addresses: vec![HERE.parse().unwrap()],
                has_claimed_name: self.has_claimed_name,
            };
            find_rival(&machine, self.reports[0].clone(), self).await.unwrap()
        }
    }

    impl Observer for Scripted {
        async fn lease_is_renewed(&self) -> Result<bool> {
            self.seconds.update(|now| now + 1);
            Ok(self.lease_is_renewed)
        }

        async fn runs_kubelet(&self) -> Result<bool> {
            Ok(self.runs_kubelet)
        }

        async fn await_report(
            &self,
            limit: Duration,
            wanted: impl Fn(&Report) -> bool,
        ) -> Option<Report> {
            for _ in 0..limit.as_secs() {
                let shown =
                    self.reports.get(self.seconds.get() as usize / 5).or(self.reports.last())?;
                if wanted(shown) {
                    return Some(shown.clone());
                }
                self.seconds.update(|now| now + 1);
            }
            None
        }
    }

    #[tokio::test]
    async fn a_live_node_is_a_rival_whatever_this_machines_kubelet_does() {
        for other in [theirs(), report("another boot", HERE)] {
            for runs_kubelet in [false, true] {
                for has_claimed_name in [false, true] {
                    let reports = std::slice::from_ref(&other);
                    let cluster = Scripted { runs_kubelet, has_claimed_name, ..showing(reports) };
                    assert_eq!(cluster.rival().await, Some(other.clone()));
                }
            }
        }
        let same_kernel =
            Scripted { runs_kubelet: false, ..showing(&[report("this boot", THERE)]) };
        assert!(same_kernel.rival().await.is_some());
    }

    #[tokio::test]
    async fn two_kubelets_are_found_on_either_ones_turn() {
        for other in [theirs(), report("this boot", THERE)] {
            let turns = [ours(), other.clone(), ours(), other.clone()];
            assert_eq!(showing(&turns).rival().await, Some(other.clone()));
            assert_eq!(showing(&turns[1..]).rival().await, Some(other));
        }
    }

    #[tokio::test]
    async fn a_machine_is_no_rival_of_its_earlier_self() {
        let dead =
            Scripted { lease_is_renewed: false, runs_kubelet: false, ..showing(&[theirs()]) };
        assert_eq!(dead.rival().await, None);
        let rebooted = showing(&[report("the last boot", HERE), ours()]);
        assert_eq!(rebooted.rival().await, None);
        let rebooted_and_renumbered =
            showing(&[report("the last boot", HERE), report("this boot", THERE)]);
        assert_eq!(rebooted_and_renumbered.rival().await, None);
        let renumbered = showing(&[report("this boot", THERE)]);
        assert_eq!(renumbered.rival().await, None);
        let just_joined_by_another_tool = showing(&[ours()]);
        assert_eq!(just_joined_by_another_tool.rival().await, None);
    }

    #[tokio::test]
    async fn a_settled_node_does_not_wait() {
        let quiet = showing(&[Report { age: STATUS_PERIOD, ..ours() }]);
        let claimed = Scripted { has_claimed_name: true, ..showing(&[ours()]) };
        for cluster in [quiet, claimed] {
            assert_eq!(cluster.rival().await, None);
            assert_eq!(cluster.seconds.get(), 0);
        }
    }
}
