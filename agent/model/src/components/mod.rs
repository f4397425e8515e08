//! Turns configuration and facts into resources. Each feature has one file, which says all that the
//! planner, the reconciler and an uninstall know of it. This is the only list of them.

mod agent;
mod autonomy;
mod builders;
mod clone_guard;
mod cni;
mod component;
mod confinement;
pub mod containerd;
mod desired;
mod firewall;
mod firewall_service;
pub mod forwarding;
mod host_services;
mod inputs;
mod kernel;
mod kubectl;
pub mod kubelet;
mod kubelet_state;
mod labels;
mod nvidia;
pub mod overlay;
pub mod pod_network;
mod proxy;
mod recording;
mod registry_hosts;
mod shutdown;
mod swap;
mod teardown;
mod tools;

pub use self::component::{Component, Prune, Reader, Reload, ServiceReader};
pub use self::desired::Desired;
use self::inputs::Stop;
pub use self::inputs::{Inputs, OverlayAssignment};
pub use self::teardown::{Cleanup, RevertRule, Stage, Teardown};
pub use self::tools::{Tool, required_packages};
use crate::ledger::Ledger;
use crate::resource::{Id, Kind, Resource, Spec};
use crate::skips::Skip;
use crate::{Digest, Result, paths};

/// In the order in which a plan lists their changes, where nothing else decides that.
static COMPONENTS: &[Component] = &[
    agent::SOFTWARE,
    host_services::FAPOLICYD,
    tools::PACKAGES,
    containerd::SOFTWARE,
    kubelet::SOFTWARE,
    kubectl::SOFTWARE,
    cni::PLUGINS,
    kernel::MODULES,
    kernel::SYSCTLS,
    swap::OFF,
    firewall::PORTS,
    firewall::EARLIER_OVERLAY_PORT,
    firewall::FIREWALLD,
    forwarding::CHAINS,
    host_services::SETTINGS,
    proxy::SETTINGS,
    agent::SERVICE,
    overlay::SERVICE,
    firewall_service::SERVICE,
    pod_network::BRIDGE,
    confinement::APPARMOR,
    containerd::PACKAGED_BINARIES,
    containerd::REGISTRIES,
    containerd::SERVICE,
    registry_hosts::FILES,
    containerd::OPEN_FILES,
    containerd::PAUSE_IMAGE,
    kubelet::SERVICE,
    autonomy::SERVICE,
    shutdown::SETTINGS,
    clone_guard::DROP_IN,
    labels::ON_NODE,
    nvidia::GPUS,
    nvidia::LABELS,
];

/// The components that a new enrolment at the hub changes.
pub const OVERLAY_COMPONENTS: &[&str] = &[
    overlay::SERVICE.name,
    firewall_service::SERVICE.name,
    forwarding::CHAINS.name,
    pod_network::BRIDGE.name,
];

pub fn desire(inputs: &Inputs) -> Result<Desired> {
    let mut desired = Desired::default();
    let skips_config =
        inputs.config.as_ref().is_some_and(|config| config.skips.contains(&Skip::Config));
    for component in COMPONENTS {
        desired.held.extend((component.held)(inputs));
    }
    for component in COMPONENTS.iter().filter(|component| component.goal <= inputs.goal) {
        let resources = match (component.build)(inputs) {
            Ok(resources) => resources,
            Err(Stop::Waiting(input)) => {
                desired.pending.push((component.name, input));
                continue;
            }
            Err(Stop::Contested(problem)) => {
                desired.contested.push(problem);
                continue;
            }
            Err(Stop::Refused(problem)) => return Err(problem),
        };
        desired.complete.push(component.name);
        for resource in resources {
            let Some(resource) = agent::beside_package(inputs, resource) else { continue };
            if skips_config && component.config_is_skippable && resource.id().kind == Kind::File {
                desired.kept_if_present.insert(resource.id());
            }
            desired.add(part_of(component, resource))?;
        }
    }
    Ok(desired)
}

/// The binary at `source` in nodegraft's place, with the units that run it. This needs no facts and
/// no configuration, so that a rollback works on a node where those cannot be read.
pub fn desire_binary(digest: &Digest, source: &str, ledger: &Ledger) -> Desired {
    let mut resources = vec![part_of(&agent::SOFTWARE, agent::binary(digest, Some(source)))];
    for unit in agent::RUN_BY {
        let entry = ledger.entries.get(&Id::unit(unit));
        let is_daemon = unit == paths::AGENT_UNIT;
        if entry.is_none() && !is_daemon {
            continue;
        }
        let running = Resource::from(Spec::Running { unit: unit.into(), file: None });
        let component = entry.and_then(|entry| named(&entry.component));
        let running = Resource { is_daemon, ..running };
        resources.push(part_of(component.unwrap_or(&agent::SERVICE), running));
    }
    Desired { resources, ..Desired::default() }
}

fn part_of(component: &Component, resource: Resource) -> Resource {
    Resource { component: component.name, optional: component.optional, ..resource }
}

/// `None` for entries that were adopted, or that another release has written.
pub fn named(name: &str) -> Option<&'static Component> {
    COMPONENTS.iter().find(|component| component.name == name)
}

pub fn prunes_directories(component: &str) -> bool {
    named(component).is_some_and(|component| component.prune == Prune::SettingsAndDirectories)
}

/// The rule for reverting `id`, with the component that has it.
pub fn revert_rule(id: &Id) -> Option<(&'static Component, &'static RevertRule)> {
    COMPONENTS.iter().find_map(|component| {
        let mut rules = component.reverts.iter();
        Some((component, rules.find(|rule| rule.kind == id.kind && rule.name == id.name)?))
    })
}

pub fn reader_of(path: &str) -> Option<Reader> {
    if path.starts_with(&paths::unit_file("")) {
        return Some(Reader::Systemd);
    }
    let mut readers = COMPONENTS.iter().flat_map(|component| component.readers);
    readers.find(|reader| reader.path == path).copied().map(Reader::Service)
}

/// What an uninstall removes at this stage, in order.
pub fn residue(stage: Stage, teardown: &Teardown) -> Vec<Cleanup> {
    let all = COMPONENTS.iter().flat_map(|component| (component.residue)(teardown));
    all.filter(|residue| residue.stage == stage).map(|residue| residue.cleanup).collect()
}

/// For the names in [`paths::STATE_DIR`], which may be a disk or a link to a shared directory.
pub fn is_own_state(name: &str) -> bool {
    COMPONENTS.iter().any(|component| component.state_files.contains(&name))
        || name.ends_with(paths::STAGED_SUFFIX)
}
