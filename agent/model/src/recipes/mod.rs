//! Turns configuration and facts into resources. Each recipe is one file, and this is the only
//! list of them.

mod agent;
mod clone_guard;
mod cni;
mod containerd;
mod firewall;
mod kernel;
mod kubectl;
mod kubelet;
mod labels;
mod neighbours;
mod nvidia;
pub mod overlay;
pub mod pod_network;
mod proxy;
mod swap;
mod tools;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

pub use self::nvidia::is_for_gpus;
pub use self::tools::Tool;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::facts::Facts;
use crate::ledger::{Goal, Ledger};
use crate::profile::Profile;
use crate::release::Release;
use crate::resource::{Id, Kind, Package, Resource, Spec, Tunnel};
use crate::runtime::Runtime;
use crate::skips::Skip;
use crate::{Problem, Result, checks, paths};

type Build = fn(&Inputs) -> Built;
type Built = Result<Vec<Resource>, Stop>;

/// Name, the first goal that includes it, and the recipe. The ledger stores the names.
const RECIPES: &[(&str, Goal, Build)] = &[
    ("agent", Goal::Installed, agent::software),
    ("fapolicyd", Goal::Installed, neighbours::allowed_programs),
    ("host-packages", Goal::Installed, tools::packages),
    ("containerd", Goal::Installed, containerd::software),
    ("kubelet", Goal::Installed, kubelet::software),
    ("kubectl", Goal::Installed, kubectl::software),
    ("cni-plugins", Goal::Installed, cni::software),
    ("modules", Goal::Joined, kernel::modules),
    ("sysctls", Goal::Joined, kernel::sysctls),
    ("swap", Goal::Joined, swap::off),
    ("firewall", Goal::Joined, firewall::ports),
    ("overlay-port", Goal::Joined, firewall::overlay_port),
    ("pod-forwarding", Goal::Joined, firewall::forwarding),
    ("neighbours", Goal::Joined, neighbours::settings),
    ("proxy", Goal::Joined, proxy::settings),
    ("agent-service", Goal::Joined, agent::service),
    ("overlay", Goal::Joined, overlay::tunnel),
    ("pod-network", Goal::Joined, pod_network::bridge),
    ("containerd-programs", Goal::Joined, containerd::packaged_programs),
    ("containerd-service", Goal::Joined, containerd::service),
    ("pause-image", Goal::Joined, containerd::pause_image),
    ("kubelet-service", Goal::Joined, kubelet::service),
    ("clone-guard", Goal::Joined, clone_guard::drop_in),
    ("labels", Goal::Joined, labels::on_node),
    ("nvidia", Goal::Joined, nvidia::gpus),
    ("gpu-labels", Goal::Joined, nvidia::labels),
];

/// All that recipes may look at. Each `None` is the output of a step that has not finished.
#[derive(Debug, Clone)]
pub struct Inputs {
    pub goal: Goal,
    pub facts: Facts,
    pub config: Option<Config>,
    pub profile: Option<Profile>,
    pub cluster: Option<Cluster>,
    pub release: Option<Release>,
    pub runtime: Option<Runtime>,
    pub overlay: Option<OverlayAssignment>,
    /// No join has succeeded on this machine yet.
    pub first_join: bool,
    /// The earlier choice of node IP, for a repair while the machine's link is down.
    pub last_node_ip: Option<Option<IpAddr>>,
}

/// The node's place in the overlay.
#[derive(Debug, Clone)]
pub struct OverlayAssignment {
    pub tunnel: Tunnel,
    /// The input of the overlay's service.
    pub enrolment: crate::Secret,
}

#[derive(Debug, Clone, Default)]
pub struct Desired {
    pub resources: Vec<Resource>,
    /// The recipes that had all their inputs.
    pub complete: Vec<&'static str>,
    /// The others, each with what it waits for.
    pub pending: Vec<(&'static str, &'static str)>,
    /// Why recipes have left their place to another program, or cannot be followed here.
    pub contested: Vec<Problem>,
    /// What stays as it is in this pass, whatever it looks like.
    pub held: BTreeSet<Id>,
}

enum Stop {
    Waiting(&'static str),
    Contested(Problem),
    Refused(Problem),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

impl Inputs {
    /// On a routed network. A lost link or default route is no reason to choose again.
    pub fn node_ip(&self, config: &Config, cluster: &Cluster) -> Result<Option<IpAddr>> {
        if self.facts.default_address.is_none() && self.last_node_ip == Some(None) {
            return Ok(None);
        }
        checks::node_address(&self.facts, &config.kubelet, &cluster.connection)
            .or_else(|refusal| config.skips.contains(&Skip::NodeIp).then_some(None).ok_or(refusal))
            .or_else(|refusal| self.last_node_ip.ok_or(refusal))
    }

    fn config(&self) -> Result<&Config, Stop> {
        self.config.as_ref().ok_or(Stop::Waiting("a configuration"))
    }

    fn profile(&self) -> Result<&Profile, Stop> {
        self.profile.as_ref().ok_or(Stop::Waiting("the node's identity"))
    }

    fn cluster(&self) -> Result<&Cluster, Stop> {
        self.cluster.as_ref().ok_or(Stop::Waiting("the cluster's details"))
    }

    fn release(&self) -> Result<&Release, Stop> {
        self.release.as_ref().ok_or(Stop::Waiting("the cluster's version"))
    }

    /// `None` on a routed network.
    fn overlay(&self) -> Result<Option<&OverlayAssignment>, Stop> {
        match self.config()?.hubs.is_empty() {
            true => Ok(None),
            false => self.overlay.as_ref().map(Some).ok_or(Stop::Waiting("enrolment at the hub")),
        }
    }

    fn labels(&self) -> Result<BTreeMap<String, String>, Stop> {
        let mut labels = self.config()?.labels.clone();
        if self.overlay()?.is_some_and(|overlay| overlay.tunnel.pod_range.is_some()) {
            labels.insert(pod_network::LABEL.into(), "builtin".into());
        }
        if self.config()?.nvidia.is_some() {
            let (key, value) = crate::nvidia::MANUFACTURER;
            labels.entry(key.into()).or_insert_with(|| value.into());
        }
        Ok(labels)
    }

    fn runtime(&self) -> Result<&Runtime, Stop> {
        self.runtime.as_ref().ok_or(Stop::Waiting("the choice of containerd"))
    }
}

pub fn desire(inputs: &Inputs) -> Result<Desired> {
    let mut desired = Desired::default();
    for &(recipe, _, build) in RECIPES.iter().filter(|(_, goal, _)| *goal <= inputs.goal) {
        match build(inputs) {
            Ok(resources) => {
                desired.complete.push(recipe);
                let ours =
                    resources.into_iter().filter_map(|one| agent::beside_package(inputs, one));
                for resource in ours {
                    desired.add(Resource { recipe, ..resource })?;
                }
            }
            Err(Stop::Waiting(input)) => desired.pending.push((recipe, input)),
            Err(Stop::Contested(problem)) => desired.contested.push(problem),
            Err(Stop::Refused(problem)) => return Err(problem),
        }
    }
    // It may be in the ledger from before the package came.
    desired.held.extend(inputs.facts.packaged.then(|| Id::file(paths::AGENT)));
    desired.held.extend(containerd::held(inputs));
    Ok(desired)
}

impl Desired {
    pub fn hold_gpus(&mut self) {
        self.held.extend(self.resources.iter().filter(|one| is_for_gpus(one)).map(Resource::id));
    }

    /// All of it, since the rest of that recipe would switch swap off at kubelet's next start.
    pub fn hold_swap(&mut self) {
        let of_swap = self.resources.iter().filter(|resource| resource.recipe == "swap");
        self.held.extend(of_swap.map(Resource::id));
    }

    /// Leaves kubelet's and containerd's settings to whoever has written them.
    pub fn hold_settings(&mut self, exists: impl Fn(&Id) -> bool) {
        let settings = self.resources.iter().filter(|one| {
            matches!(one.recipe, "kubelet-service" | "containerd-service")
                && one.id().kind == Kind::File
        });
        self.held.extend(settings.map(Resource::id).filter(exists));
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

fn package(name: impl Into<String>, unless_program: Option<&'static str>) -> Resource {
    Spec::Packages(vec![Package { name: name.into(), unless_program }]).into()
}

fn unit_file(unit: &'static str, text: &str) -> Resource {
    Resource::file(paths::unit_file(unit), text).restarts(unit)
}

/// A unit that runs now and, once it has started, at each boot. Its file is ours or a package's.
fn service(unit: &str, own_file: bool) -> [Resource; 2] {
    let file = own_file.then(|| paths::unit_file(unit));
    let running = Spec::Running { unit: unit.to_owned(), file };
    [running.into(), Resource::from(Spec::Autostart(unit.to_owned())).needs(Id::unit(unit))]
}
