//! What every verb shares: take the lock, look at the machine, plan, and converge.

use std::path::Path;
use std::time::Duration;

use host::download::Progress;
use host::lock::Lock;
use host::{detect, files, kernel};
use model::facts::{Cgroup, Facts};
use model::ledger::Goal;
use model::partition::EcrRegistry;
use model::plan::{self, Change};
use model::recipes::{self, Desired, Inputs};
use model::resource::{Id, Kind};
use model::runtime::{self, Source};
use model::{Result, checks, paths};

use crate::machine::Machine;
use crate::{apply, observe, pass};

#[derive(Clone)]
pub struct Options {
    /// How long to wait for another program that is using the package manager.
    pub patience: Duration,
    pub progress: Progress,
}

pub struct Session {
    pub inputs: Inputs,
    pub machine: Machine,
    _lock: Option<Lock>,
}

impl Session {
    /// `driver` names the verb to any process that has to wait. A dry run has none, takes no lock
    /// and writes nothing.
    pub async fn open(
        goal: Goal,
        driver: Option<&str>,
        source: Option<Source>,
        options: &Options,
    ) -> Result<Self> {
        runtime::check_source(source, &detect::platform()?.0)?;
        let waiting = |holder: &str| tracing::info!("waiting for {holder} to finish");
        let lock = match driver {
            Some(driver) => {
                Some(Lock::acquire(Path::new(paths::CONVERGE_LOCK), driver, waiting).await?)
            }
            None => None,
        };
        let facts = detect::facts().await?;
        tracing::info!("found {}", describe(&facts));
        if goal == Goal::Joined {
            checks::can_join(&facts, source)?;
        }
        let machine = Machine::open(&facts, options)?;
        if !machine.book.read(|ledger| ledger.entries.contains_key(&Id::file(paths::KUBELET))) {
            checks::room(&facts.space)?;
        }
        if lock.is_some() {
            files::make_directory(Path::new(paths::STATE_DIR), 0o700)?;
        }
        let release = machine.book.read(|ledger| ledger.release.clone());
        let inputs = Inputs {
            goal,
            facts,
            release,
            config: None,
            profile: None,
            cluster: None,
            runtime: None,
            overlay: None,
        };
        Ok(Self { inputs, machine, _lock: lock })
    }

    /// Starts the downloads of the recipes that have their inputs, while other steps still run.
    pub fn prefetch(&self, inputs: &Inputs) -> Result<()> {
        for resource in recipes::desire(inputs)?.resources {
            if let Some(download) = resource.spec.download() {
                drop(self.machine.fetch(&resource.id(), download));
            }
        }
        Ok(())
    }

    pub async fn plan(&self) -> Result<(Desired, Vec<Change>)> {
        let desired = recipes::desire(&self.inputs)?;
        let observed = observe::all(&self.machine, &desired).await?;
        let changes = self.machine.book.read(|ledger| plan::plan(&desired, &observed, ledger));
        Ok((desired, changes))
    }

    /// The last checks before the machine is changed.
    pub async fn clear(&self, changes: &[Change]) -> Result<()> {
        let planned = |kind| changes.iter().any(|change| change.id.kind == kind);
        if planned(Kind::Swap) {
            kernel::check_swap_fits()?;
        }
        if planned(Kind::Packages) {
            self.machine.packages.wait_until_free().await?;
        }
        Ok(())
    }

    pub async fn converge(&self, changes: &[Change]) -> Result<()> {
        let (machine, Inputs { goal, release, runtime, cluster, .. }) =
            (&self.machine, self.inputs.clone());
        machine
            .book
            .update(|ledger| {
                ledger.goal = ledger.goal.max(Some(goal));
                (ledger.release, ledger.runtime) = (release, runtime);
                ledger.cluster = cluster.or(ledger.cluster.take());
            })
            .await?;
        // The image is loaded after containerd starts, and can be fetched long before.
        let image = async {
            let name = changes
                .iter()
                .find(|change| change.id.kind == Kind::Image)
                .map(|change| &change.id.name);
            if let Some((name, registry)) =
                name.and_then(|name| Some((name, EcrRegistry::of_image(name)?)))
            {
                drop(apply::image_archive(machine, name, &registry).await);
            }
            std::future::pending().await
        };
        tokio::select! {
            result = pass::run_in_order(changes, |change| apply::change(machine, change)) => result?,
            () = image => {}
        }
        machine.book.update(|ledger| ledger.reached = ledger.reached.max(Some(goal))).await
    }
}

fn describe(facts: &Facts) -> String {
    let gibibytes = |bytes: u64| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
    let mut parts = vec![
        format!("{} on {}", facts.os.name, facts.arch),
        format!("{} CPUs", facts.cpus),
        format!("{} of memory", gibibytes(facts.memory_bytes)),
    ];
    parts.extend(facts.disk_bytes.map(|bytes| format!("{} of disk", gibibytes(bytes))));
    parts.push(format!("cgroup v{}", if facts.cgroup == Cgroup::V2 { 2 } else { 1 }));
    parts.push(if facts.swap.active.is_empty() { "no swap" } else { "swap in use" }.into());
    parts.push(facts.firewall.map_or("no firewall", |firewall| firewall.name()).into());
    let containerd = facts.containerd.as_ref().map(|found| format!("containerd {}", found.version));
    parts.push(containerd.unwrap_or_else(|| "no containerd".into()));
    parts.join(", ")
}
