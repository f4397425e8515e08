//! What every verb shares: take the lock, look at the machine, plan, and converge.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use host::download::Progress;
use host::lock::Lock;
use host::{detect, files, kernel, memo, timeline};
use model::config::Overrides;
use model::facts::{Cgroup, Facts};
use model::ledger::{Goal, LastKnownGood, Operation};
use model::partition::EcrRegistry;
use model::plan::{self, Change};
use model::recipes::{self, Desired, Inputs};
use model::resource::{Id, Kind, Observed};
use model::runtime::{self, Source, fragments};
use model::skips::Skip;
use model::{ErrorKind, Problem, Result, checks, paths};
use tokio::sync::OnceCell;

use crate::book::{self, Book};
use crate::machine::Machine;
use crate::{apply, labels, observe, pass, ready, saved_config, taints};

#[derive(Clone)]
pub struct Options {
    /// How long to wait for another program that is using the package manager.
    pub patience: Duration,
    pub progress: Progress,
    /// This process belongs to `nodegraft.service`, and would not outlive a restart of that.
    pub in_service: bool,
}

pub struct Session {
    pub inputs: Inputs,
    pub machine: Machine,
    /// The configuration's file is written where it is missing, and otherwise left to its editor.
    pub spares_config: bool,
    /// What the next plans leave as it is.
    pub held: BTreeSet<Id>,
    /// Its inputs are learnt afresh, and not recalled.
    is_join: bool,
    lock: Option<Lock>,
}

pub struct Survey {
    pub desired: Desired,
    observed: BTreeMap<Id, Observed>,
}

#[derive(Default)]
pub struct Outcome {
    pub done: Vec<Change>,
    /// The changes that are done, and those that turned out not to be needed.
    pub settled: BTreeSet<Id>,
    pub failures: BTreeMap<Id, Problem>,
    pub first_failure: Option<Problem>,
}

/// `holder` names the verb to any process that has to wait.
pub async fn take(lock: &str, holder: &str) -> Result<Lock> {
    let waiting = |other: &str| tracing::info!("waiting for {other} to finish");
    Lock::acquire(Path::new(lock), holder, waiting).await
}

/// Takes the driver lock for a verb that cannot begin while another is unfinished.
pub async fn drive(holder: &str) -> Result<Lock> {
    let lock = take(paths::DRIVER_LOCK, holder).await?;
    book::peek()?.operation.as_ref().map_or(Ok(lock), |other| Err(unfinished(other)))
}

pub fn unfinished(operation: &Operation) -> Problem {
    let (job, command) = match operation {
        Operation::Upgrading(upgrade) => {
            ("upgrade", format!("upgrade {}", upgrade.to.release.version))
        }
        Operation::Removing(_) => ("uninstall", "uninstall".into()),
    };
    Problem::new(
        format!("an {job} of this node has not finished"),
        "it is still at work, or was cut off",
        format!("Run `nodegraft {command}`, which waits for it or finishes it."),
    )
}

impl Session {
    /// A dry run has no `holder`, takes no lock and writes nothing.
    pub async fn open(
        goal: Goal,
        holder: Option<&str>,
        source: Option<Source>,
        options: &Options,
    ) -> Result<Self> {
        runtime::check_source(source, &detect::platform()?.0)?;
        let lock = Self::lock(holder).await?;
        let facts = timeline::step("look at the machine", detect::facts(None)).await?;
        tracing::info!("found {}", describe(&facts));
        if goal == Goal::Joined {
            checks::can_join(&facts, source)?;
        }
        let book = Book::on_this_machine()?;
        if !facts.has_pods
            && !book.read(|ledger| ledger.entries.contains_key(&Id::file(paths::KUBELET)))
        {
            checks::room(&facts.space)?;
        }
        if lock.is_some() {
            files::make_directory(Path::new(paths::STATE_DIR), 0o700)?;
        }
        let mut session = Self::assemble(goal, facts, book, lock, options)?;
        session.is_join = goal == Goal::Joined;
        Ok(session)
    }

    pub async fn lock(holder: Option<&str>) -> Result<Option<Lock>> {
        match holder {
            Some(holder) => take(paths::CONVERGE_LOCK, holder).await.map(Some),
            None => Ok(None),
        }
    }

    pub fn assemble(
        goal: Goal,
        facts: Facts,
        book: Book,
        lock: Option<Lock>,
        options: &Options,
    ) -> Result<Self> {
        let facts = book.read(|ledger| crate::containerd::with_ownership(facts, ledger));
        let inputs = book.read(|ledger| Inputs {
            goal,
            facts: Facts { nvidia: facts.nvidia.owned_as_in(ledger), ..facts },
            release: ledger.release.clone(),
            config: None,
            profile: None,
            cluster: None,
            runtime: None,
            overlay: None,
            first_join: goal == Goal::Joined && !ledger.has_joined(),
            last_node_ip: None,
        });
        let machine = Machine::open(book, options)?;
        Ok(Self {
            inputs,
            machine,
            spares_config: false,
            is_join: false,
            held: BTreeSet::new(),
            lock,
        })
    }

    /// Starts the downloads of the recipes that have their inputs, while other steps still run.
    /// One that waits for another resource is left to the pass.
    pub fn prefetch(&self, inputs: &Inputs) -> Result<()> {
        for resource in recipes::desire(inputs)?.resources {
            if let Some(download) = resource.spec.download().filter(|_| resource.needs.is_empty()) {
                drop(self.machine.fetch(&resource.id(), download));
            }
        }
        Ok(())
    }

    pub async fn survey(&self) -> Result<Survey> {
        let mut inputs = self.inputs.clone();
        let proxy = inputs.config.as_ref().and_then(|config| config.proxy.as_ref());
        inputs.facts.decoded_proxy_ca = host::net::proxy::decoded_ca(proxy);
        let mut desired = recipes::desire(&inputs)?;
        let owned: Vec<Id> = self.machine.book.read(|ledger| {
            desired.keep_directories(ledger);
            ledger.entries.keys().cloned().collect()
        });
        let observed = observe::all(&self.machine, &self.inputs, &desired).await?;
        // kubelet gives a new Node its labels, and one that cannot be seen cannot be changed.
        if self.machine.membership.as_ref().is_some_and(|member| {
            member.sight.is_err() || (member.node().is_none() && !self.inputs.first_join)
        }) {
            let all = owned.into_iter().chain(observed.keys().cloned());
            desired.held.extend(all.filter(|id| id.kind == Kind::Label));
        }
        if let Some(conflict) = labels::conflict(&self.machine, &desired).await {
            desired.held.extend(conflict.labels);
            desired.contested.push(conflict.problem);
        }
        if self.inputs.config.as_ref().is_some_and(|config| config.skips.contains(&Skip::Config)) {
            desired
                .hold_settings(|id| observed.get(id).is_some_and(|seen| *seen != Observed::Absent));
        }
        let file = Id::file(paths::CONFIG);
        let edited = match (observed.get(&file), &self.inputs.config) {
            (Some(Observed::File { digest, .. }), Some(config)) => {
                *digest != model::Digest::of(config.text.expose())
            }
            (seen, _) => matches!(seen, Some(Observed::Link(_))),
        };
        desired.held.extend((self.spares_config && edited).then_some(file));
        // Other flags than ours are those of an `init` that was cut off, and count as an edit.
        let flags = self.inputs.config.as_ref().and_then(|config| config.flags.as_ref());
        if self.spares_config
            && saved_config::flags_file().is_some_and(|saved| Some(&saved) != flags)
        {
            desired.held.insert(Id::file(Overrides::PATH));
        }
        desired.held.extend(self.held.iter().cloned());
        Ok(Survey { desired, observed })
    }

    /// Refuses new settings that running pods would not survive for their labels.
    pub async fn check_labels(&self) -> Result<()> {
        labels::check(&self.machine, &self.inputs).await
    }

    pub fn changes(&self, Survey { desired, observed }: &Survey) -> Vec<Change> {
        self.machine.book.read(|ledger| plan::plan(desired, observed, ledger))
    }

    pub async fn plan(&self) -> Result<Vec<Change>> {
        Ok(self.changes(&timeline::step("plan", self.survey()).await?))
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

    /// Fails with the first change that does.
    pub async fn converge(&self, changes: &[Change]) -> Result<()> {
        let outcome = self.carry_out(changes).await?;
        outcome.first_failure.map_or(Ok(()), Err)?;
        self.check_restarted_kubelet(&outcome.done).await?;
        self.accept().await
    }

    /// Settings that a node's kubelet exits with must not become the last good ones.
    pub async fn check_restarted_kubelet(&self, done: &[Change]) -> Result<()> {
        let kubelet = Id::unit(paths::KUBELET_UNIT);
        if self.inputs.first_join || !done.iter().any(|change| change.id == kubelet) {
            return Ok(());
        }
        let came_up = ready::kubelet_comes_up(&self.config()?.kubelet).await;
        came_up.map_err(|problem| problem.with_kind(ErrorKind::UnitFailed))
    }

    pub async fn carry_out(&self, changes: &[Change]) -> Result<Outcome> {
        let (machine, Inputs { goal, release, runtime, cluster, profile, .. }) =
            (&self.machine, self.inputs.clone());
        machine
            .book
            .update(|ledger| {
                ledger.goal = ledger.goal.max(Some(goal));
                (ledger.release, ledger.runtime) = (release, runtime);
                ledger.cluster = cluster.or(ledger.cluster.take());
                ledger.profile = profile.or(ledger.profile.take());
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
        let outcome = RefCell::new(Outcome::default());
        let labelled = OnceCell::new();
        let apply_one = async |change: &Change| match change.id.kind {
            Kind::Label => {
                let all = labelled.get_or_init(|| labels::apply(machine, changes)).await;
                all.clone().map(|()| true)
            }
            Kind::Unit => {
                let started = apply::change(machine, change).await;
                started.map_err(|problem| problem.with_kind(ErrorKind::UnitFailed))
            }
            _ => apply::change(machine, change).await,
        };
        let apply = async |change: &Change| {
            let name = format!("{} {} {}", change.action, change.id.kind, change.id.name);
            let result = timeline::step(name, apply_one(change)).await;
            let mut outcome = outcome.borrow_mut();
            match &result {
                Ok(needed) => {
                    outcome.settled.insert(change.id.clone());
                    outcome.done.extend(needed.then(|| change.clone()));
                }
                Err(problem) => drop(outcome.failures.insert(change.id.clone(), problem.clone())),
            }
            result.map(drop)
        };
        let first_failure = tokio::select! {
            result = pass::run_in_order(changes, &apply) => result.err(),
            never = image => never,
        };
        Ok(Outcome { first_failure, ..outcome.take() })
    }

    /// Records that the goal is reached with this input.
    pub async fn accept(&self) -> Result<()> {
        let Inputs { goal, facts, config, cluster, .. } = &self.inputs;
        let reads_drop_ins = self.is_join
            || facts.containerd_fragments.iter().any(|(path, _)| fragments::is_drop_in(path))
            || self.machine.book.read(|ledger| {
                ledger.last_known_good.as_ref().is_some_and(|last| last.reads_drop_ins)
            });
        let accepted =
            config.as_ref().zip(cluster.as_ref()).map(|(config, cluster)| LastKnownGood {
                config: config.text.clone(),
                flags: config.flags.clone(),
                containerd_fragments: facts.containerd_fragments.clone(),
                reads_drop_ins,
                node_ip: (self.inputs.node_ip(config, cluster).unwrap_or_default())
                    .filter(|_| config.hubs.is_empty()),
            });
        let accept = |ledger: &mut model::ledger::Ledger| {
            ledger.reached = ledger.reached.max(Some(*goal));
            ledger.last_known_good = accepted.or(ledger.last_known_good.take());
        };
        let before = self.machine.book.read(|ledger| ledger.last_known_good.clone());
        if let (Some(config), Some(membership)) = (config, &self.machine.membership)
            && !before
                .is_some_and(|before| before.config == config.text && before.flags == config.flags)
        {
            let before = self.machine.book.read(saved_config::accepted);
            taints::record_edit(before.as_ref(), config, &membership.sight)?;
        }
        host::net::proxy::keep_authorities()?;
        self.machine.book.update(accept).await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.lock.is_some() && self.inputs.goal == Goal::Joined {
            memo::save();
        }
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
