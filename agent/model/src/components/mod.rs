//! Turns configuration and facts into resources. Each component is one file, and this is the only
//! list of them.

mod agent;
mod builders;
mod clone_guard;
mod cni;
mod containerd;
mod firewall;
mod host_services;
mod inputs;
mod kernel;
mod kubectl;
mod kubelet;
mod labels;
mod nvidia;
pub mod overlay;
pub mod pod_network;
mod proxy;
mod swap;
mod tools;

use std::collections::BTreeSet;

use self::builders::{package, service, unit_file};
use self::inputs::{Built, Stop};
pub use self::inputs::{Inputs, OverlayAssignment};
pub use self::tools::Tool;
use crate::ledger::{Goal, Ledger};
use crate::resource::{Id, Kind, Resource, Spec};
use crate::skips::Skip;
use crate::{Digest, Problem, Result, paths};

type Build = fn(&Inputs) -> Built;

const COMPONENTS: &[Component] = &[
    Component::software("agent", agent::software),
    Component::software("fapolicyd", host_services::allowed_programs),
    Component::software("host-packages", tools::packages),
    Component::software("containerd", containerd::software),
    Component::software("kubelet", kubelet::software),
    Component::software("kubectl", kubectl::software),
    Component::software("cni-plugins", cni::software),
    Component::node("modules", kernel::modules),
    Component::node("sysctls", kernel::sysctls),
    Component::node("swap", swap::off),
    Component::node("firewall", firewall::ports),
    Component::node("overlay-port", firewall::overlay_port),
    Component::node("pod-forwarding", firewall::forwarding),
    Component::node("neighbours", host_services::settings),
    Component::node("proxy", proxy::settings),
    Component::node("agent-service", agent::service),
    Component::node("overlay", overlay::tunnel),
    Component::node("pod-network", pod_network::bridge),
    Component::node("containerd-programs", containerd::packaged_programs),
    Component::node("containerd-service", containerd::service),
    Component::node("pause-image", containerd::pause_image),
    Component::node("kubelet-service", kubelet::service),
    Component::node("clone-guard", clone_guard::drop_in),
    Component::node("labels", labels::on_node),
    Component::node("nvidia", nvidia::gpus).optional("GPUs"),
    Component::node("gpu-labels", nvidia::labels).optional("GPUs"),
];

/// The components that a new enrolment at the hub changes.
pub const OVERLAY_COMPONENTS: &[&str] = &["overlay", "pod-network"];

struct Component {
    /// The ledger stores it.
    name: &'static str,
    /// The first goal that includes it.
    goal: Goal,
    build: Build,
    optional: Option<&'static str>,
}

impl Component {
    /// Part of `install`.
    const fn software(name: &'static str, build: Build) -> Self {
        Self { name, goal: Goal::Installed, build, optional: None }
    }

    const fn node(name: &'static str, build: Build) -> Self {
        Self { name, goal: Goal::Joined, build, optional: None }
    }

    /// Its failure fails no upgrade, and leaves a joining machine a node without that `feature`.
    const fn optional(self, feature: &'static str) -> Self {
        Self { optional: Some(feature), ..self }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Desired {
    pub resources: Vec<Resource>,
    /// The components that had all their inputs.
    pub complete: Vec<&'static str>,
    /// The others, each with what it waits for.
    pub pending: Vec<(&'static str, &'static str)>,
    /// Why components have left their place to another program, or cannot be followed here.
    pub contested: Vec<Problem>,
    /// What stays as it is in this pass, whatever it looks like.
    pub held: BTreeSet<Id>,
    /// What is created if it is missing, and otherwise stays as it is.
    pub kept_if_present: BTreeSet<Id>,
}

pub fn desire(inputs: &Inputs) -> Result<Desired> {
    let mut desired = Desired::default();
    for component in COMPONENTS.iter().filter(|component| component.goal <= inputs.goal) {
        let Component { name: component, optional, build, .. } = *component;
        match build(inputs) {
            Ok(resources) => {
                desired.complete.push(component);
                let ours =
                    resources.into_iter().filter_map(|one| agent::beside_package(inputs, one));
                for resource in ours {
                    desired.add(Resource { component, optional, ..resource })?;
                }
            }
            Err(Stop::Waiting(input)) => desired.pending.push((component, input)),
            Err(Stop::Contested(problem)) => desired.contested.push(problem),
            Err(Stop::Refused(problem)) => return Err(problem),
        }
    }
    // It may be in the ledger from before the package came.
    desired.held.extend(inputs.facts.packaged.then(|| Id::file(paths::AGENT)));
    desired.held.extend(containerd::held(inputs));
    if inputs.config.as_ref().is_some_and(|config| config.skips.contains(&Skip::Config)) {
        desired.keep_existing_settings();
    }
    Ok(desired)
}

/// The binary at `source` in nodegraft's place, with the units that run it. This needs no facts and
/// no configuration, so that a rollback works on a node where those cannot be read.
pub fn desire_binary(digest: &Digest, source: &str, ledger: &Ledger) -> Desired {
    let mut resources =
        vec![Resource { component: "agent", ..agent::binary(digest, Some(source)) }];
    for unit in agent::RUN_BY {
        let entry = ledger.entries.get(&Id::unit(unit));
        if entry.is_none() && unit != paths::AGENT_UNIT {
            continue;
        }
        let mut running = Resource::from(Spec::Running { unit: unit.into(), file: None });
        let component = COMPONENTS
            .iter()
            .find(|component| entry.is_some_and(|entry| entry.component == component.name));
        running.component = component.map_or("agent-service", |component| component.name);
        running.optional = component.and_then(|component| component.optional);
        resources.push(running);
    }
    Desired { resources, ..Desired::default() }
}

impl Desired {
    /// Leaves kubelet's and containerd's settings to whoever has written them.
    fn keep_existing_settings(&mut self) {
        let settings = self.resources.iter().filter(|one| {
            matches!(one.component, "kubelet-service" | "containerd-service")
                && one.id().kind == Kind::File
        });
        self.kept_if_present.extend(settings.map(Resource::id));
    }

    /// Adds the directories that we made for the files. Others' directories are theirs to set.
    pub fn keep_directories(&mut self, ledger: &Ledger) {
        let made = ledger.entries.keys().filter(|id| id.kind == Kind::Directory);
        let made = made.map(|id| (id.name.as_str(), 0o755)).chain([(paths::STATE_DIR, 0o700)]);
        self.resources
            .extend(made.map(|(path, mode)| Spec::Directory { path: path.into(), mode }.into()));
    }

    fn add(&mut self, new: Resource) -> Result<()> {
        let id = new.id();
        let Some(old) = self.resources.iter_mut().find(|old| old.id() == id) else {
            self.resources.push(new);
            return Ok(());
        };
        let (Spec::Packages(packages), Spec::Packages(more)) = (&mut old.spec, new.spec) else {
            return Err(Problem::new(
                format!("cannot plan {id}"),
                "the configuration names a path that nodegraft needs for something else",
                "Choose another path.",
            ));
        };
        packages.extend(more);
        old.needs.extend(new.needs);
        old.before.extend(new.before);
        Ok(())
    }
}
