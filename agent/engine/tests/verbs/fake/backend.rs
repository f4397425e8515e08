//! Resources in memory. Like the real backend, it writes its intent to the ledger before each effect.

use std::collections::BTreeMap;
use std::sync::Arc;

use model::components::{Desired, Inputs};
use model::config::Overrides;
use model::ledger::{Applied, Entry, Ledger, Prior};
use model::plan::{Action, Change};
use model::resource::{Id, Kind, Observed, Resource, Spec};
use model::{Digest, Result, Version, paths};
use nodegraft_engine::resources::{Backend, Observations, Refusals};
use nodegraft_engine::state::{LedgerStore, NodeSnapshot};

use super::process::Process;
use super::world::{KUBELET_DROP_IN, World, file, problem};

/// The verbs read these themselves, so they are real files.
const ON_DISK: [&str; 3] = [paths::CONFIG, paths::PROFILE, Overrides::PATH];

#[derive(Clone)]
pub struct FakeBackend {
    pub process: Process,
    pub ledger: Arc<LedgerStore>,
    pub snapshot: Option<NodeSnapshot>,
}

impl FakeBackend {
    fn look(&self, id: &Id) -> Observed {
        if id.kind == Kind::File && ON_DISK.contains(&id.name.as_str()) {
            let text = std::fs::read_to_string(self.process.state.path(&id.name));
            return text.map_or(Observed::Absent, |text| file(&text, 0o600));
        }
        let world = self.process.world();
        let on_node = |key| Some(Observed::Value(world.node.as_ref()?.labels.get(key)?.clone()));
        let seen = match id.kind {
            Kind::Swap => Some(Observed::Outstanding(world.facts.swap.active.clone())),
            Kind::Label => on_node(&id.name),
            Kind::Unit if id.name == paths::KUBELET_UNIT && world.node.is_none() => {
                world.has(id).then(|| Observed::Unhealthy("its Node is gone".into()))
            }
            _ => world.resources.get(id).cloned(),
        };
        seen.unwrap_or(Observed::Absent)
    }

    async fn check_writable(&self, id: &Id) -> Result<()> {
        if self.process.world().faults.hanging.contains(id) {
            std::future::pending::<()>().await;
        }
        if self.process.world().faults.unwritable.contains(id) {
            return Err(problem(&format!("cannot write {}", id.name)));
        }
        Ok(())
    }

    async fn restart(&self, change: &Change, resource: &Resource) -> Result<bool> {
        let unit = &change.id.name;
        if self.process.in_daemon && unit == paths::AGENT_UNIT {
            return Ok(false);
        }
        if change.follows && !self.ledger.read(|ledger| ledger.restarts_owed.contains(unit)) {
            return Ok(false);
        }
        let entry = Entry::new(resource.component, Prior::Absent);
        self.ledger.update(|ledger| ledger.claim(change.id.clone(), entry)).await?;
        self.process.effect(format!("{} {unit}", change.action), |world| world.start(unit)).await;
        self.ledger.update(|ledger| ledger.restarts_owed.retain(|owed| owed != unit)).await?;
        Ok(true)
    }

    fn write(&self, world: &mut World, resource: &Resource) {
        match &resource.spec {
            Spec::File { path, text, .. } if ON_DISK.contains(&path.as_str()) => {
                let path = self.process.state.path(path);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                return std::fs::write(path, text.expose()).unwrap();
            }
            Spec::File { path, text, .. } if path == KUBELET_DROP_IN => {
                world.kubelet_config = text.expose().into();
            }
            Spec::Binary { path, download } if path == paths::KUBELET => {
                world.kubelet_binary = Version::find(&download.url);
            }
            Spec::SwapOff => return world.facts.swap.active.clear(),
            Spec::SwapLinesOff { .. } => world.facts.swap.in_fstab = true,
            _ => {}
        }
        world.resources.insert(resource.id(), in_place(&resource.spec));
    }
}

/// What is observed of a resource that is as it should be.
fn in_place(spec: &Spec) -> Observed {
    match spec {
        Spec::File { text, mode, .. } => file(text.expose(), *mode),
        Spec::Agent { digest, .. } => {
            Observed::File { digest: digest.clone(), mode: 0o755, owner: 0 }
        }
        Spec::Binary { download, .. } => file(&download.url, 0o755),
        Spec::Key { url, .. } => file(url, 0o644),
        Spec::Archive { .. } => Observed::Members(BTreeMap::new()),
        Spec::Link { target, .. } => Observed::Link(target.clone()),
        Spec::Packages(_) | Spec::Chains(_) | Spec::Tunnel(_) => Observed::Outstanding(Vec::new()),
        Spec::Sysctl { value, .. } => Observed::Value(value.clone()),
        _ => Observed::Present,
    }
}

fn entry_for(resource: &Resource, found: &Observed) -> Entry {
    let prior = match found.clone() {
        Observed::File { digest, mode, owner: uid } => Prior::File { digest, mode, uid, gid: 0 },
        _ => Prior::Absent,
    };
    let mut entry = Entry::for_resource(resource, prior);
    let url = match &resource.spec {
        Spec::Key { url, .. } => Some(url.clone()),
        spec => spec.download().map(|download| download.url.clone()),
    };
    entry.digest = match in_place(&resource.spec) {
        Observed::File { digest, .. } => Some(digest),
        _ => url.as_ref().map(Digest::of),
    };
    entry.applied = url.map(|url| Applied::Download { url });
    entry
}

impl Backend for FakeBackend {
    fn ledger(&self) -> &LedgerStore {
        &self.ledger
    }

    fn node_snapshot(&self) -> Option<&NodeSnapshot> {
        self.snapshot.as_ref()
    }

    async fn observe(&self, desired: &Desired) -> Result<Observations> {
        let mut observations = Observations::default();
        for id in desired.resources.iter().map(Resource::id) {
            if self.process.world().faults.unreadable.contains(&id) {
                let problem = problem(&format!("cannot read {}", id.name));
                observations.failed.insert(id, problem);
            } else if id.kind == Kind::Label && !matches!(self.snapshot, Some(Ok(Some(_)))) {
                observations.unknown.insert(id);
            } else {
                observations.seen.insert(id.clone(), self.look(&id));
            }
        }
        Ok(observations)
    }

    async fn preflight(&self, _: &Desired, changes: &[Change]) -> Refusals {
        if !self.process.world().faults.swap_does_not_fit {
            return Refusals::new();
        }
        let of_swap = changes.iter().filter(|change| change.id.kind == Kind::Swap);
        let off = of_swap.filter(|change| change.action == Action::Disable);
        off.map(|change| (change.id.clone(), problem("swap does not fit"))).collect()
    }

    async fn wait_until_free(&self, _: &[Change]) -> Result<()> {
        Ok(())
    }

    async fn prefetch(&self, _: &[Change]) {}

    async fn apply(&self, change: &Change, resource: &Resource) -> Result<bool> {
        self.check_writable(&change.id).await?;
        if change.id.kind == Kind::Unit {
            return self.restart(change, resource).await;
        }
        let found = self.look(&change.id);
        let mut outdated = self.ledger.read(|ledger| resource.outdates(ledger));
        let claim = |ledger: &mut Ledger| {
            ledger.restarts_owed.extend(outdated.iter().map(|unit| (*unit).to_owned()));
            ledger.claim(change.id.clone(), entry_for(resource, &found));
        };
        self.ledger.update(claim).await?;
        outdated.extend(resource.restarts);
        let write = |world: &mut World| {
            self.write(world, resource);
            outdated.retain(|unit| world.runs(unit));
            world.stale_units.extend(outdated.into_iter().map(String::from));
        };
        self.process.effect(format!("write {}", change.id), write).await;
        Ok(true)
    }

    async fn revert(&self, change: &Change) -> Result<()> {
        let id = &change.id;
        self.check_writable(id).await?;
        let entry = self.ledger.read(|ledger| ledger.entries[id].clone());
        self.ledger.update(|ledger| ledger.restarts_owed.extend(entry.restarts.clone())).await?;
        let revert = |world: &mut World| {
            if ON_DISK.contains(&id.name.as_str()) {
                drop(std::fs::remove_file(self.process.state.path(&id.name)));
            }
            if id.name == KUBELET_DROP_IN {
                world.kubelet_config.clear();
            }
            match entry.prior {
                Prior::File { digest, mode, uid: owner, .. } => {
                    world.resources.insert(id.clone(), Observed::File { digest, mode, owner })
                }
                _ => world.resources.remove(id),
            };
        };
        self.process.effect(format!("revert {id}"), revert).await;
        self.ledger.update(|ledger| drop(ledger.entries.remove(id))).await
    }

    async fn apply_batch(&self, changes: &[&Change]) -> Result<()> {
        let claim = |ledger: &mut Ledger| {
            for resource in changes.iter().filter_map(|change| change.resource.as_ref()) {
                ledger.claim(resource.id(), Entry::new(resource.component, Prior::Absent));
            }
        };
        self.ledger.update(claim).await?;
        let patch = |world: &mut World| {
            let Some(node) = &mut world.node else { return };
            for change in changes {
                match change.resource.as_ref().map(|resource| &resource.spec) {
                    Some(Spec::Label { key, value }) => {
                        node.labels.insert(key.clone(), value.clone())
                    }
                    _ => node.labels.remove(&change.id.name),
                };
            }
        };
        self.process.effect("patch labels".into(), patch).await;
        let removed =
            |id: &Id| changes.iter().any(|change| change.id == *id && change.resource.is_none());
        self.ledger.update(|ledger| ledger.entries.retain(|id, _| !removed(id))).await
    }

    async fn finish(&self) -> Result<()> {
        Ok(())
    }

    async fn verify(&self, resource: &Resource) -> Result<()> {
        let id = resource.id();
        if id.kind == Kind::Unit && !self.process.world().has(&id) {
            return Err(problem(&format!("{} has exited", id.name)));
        }
        Ok(())
    }

    fn check_settings(&self, inputs: &Inputs) -> Result<()> {
        inputs.class_fields().check_honoured(inputs.node_network())
    }

    async fn check_pods_survive(&self, inputs: &Inputs) -> Result<()> {
        let labels = &inputs.config.as_ref().unwrap().labels;
        if self.process.world().pods.iter().all(|pod| pod.fits(labels)) {
            Ok(())
        } else {
            Err(problem("a pod requires a label"))
        }
    }

    async fn validate(&self, _: &Inputs) -> Result<()> {
        Ok(())
    }

    fn persist(&self) -> Result<()> {
        Ok(())
    }
}
