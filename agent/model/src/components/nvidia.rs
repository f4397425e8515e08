//! NVIDIA's driver and toolkit, and the service that offers the GPUs to pods. kubelet waits for
//! none of it, so a driver is built beside the rest of a join.

use super::builders::{self, unit_file};
use super::component::{Component, Prune};
use super::containerd;
use super::inputs::{Built, Inputs, Stop};
use super::teardown::{Cleanup, RevertRule};
use crate::nvidia::{self, Card, Modules, Nvidia, RepositoryFile, Setup, Switches};
use crate::paths::{self, GPU_UNIT};
use crate::render::HEADER;
use crate::resource::{Id, Kind, Resource, Spec};
use crate::{Problem, Result, Version};

const FEATURE: &str = "GPUs";

pub const GPUS: Component = Component {
    optional: Some(FEATURE),
    prune: Prune::SettingsAndUnits,
    reverts: &[
        RevertRule {
            is_member: nvidia::is_nvidias,
            ..RevertRule::of(Kind::PackageSet, nvidia::TOOLKIT)
        },
        RevertRule {
            is_member: nvidia::is_nvidias,
            is_follower: nvidia::follows_kernel,
            then: Some(|| Cleanup::GpuDriver),
            ..RevertRule::of(Kind::PackageSet, nvidia::DRIVER)
        },
        RevertRule {
            then: Some(|| Cleanup::File(nvidia::inventory::CDI_FILE.into())),
            ..RevertRule::of(Kind::Unit, GPU_UNIT)
        },
    ],
    ..Component::node("nvidia", gpus)
};

pub const LABELS: Component =
    Component { optional: Some(FEATURE), ..Component::node("gpu-labels", labels) };

const NOUVEAU: Spec = Spec::ModuleBlacklist {
    name: "nouveau",
    modules: &["nouveau", "nova_drm", "nova_core"],
    reason: "it has a GPU",
};

const NO_NOUVEAU: &str = "blacklist nouveau\noptions nouveau modeset=0\nblacklist nova_core\n";

impl Inputs {
    /// What to install for the GPUs, or why they cannot be set up.
    pub fn gpu_setup(&self, wanted: Nvidia) -> Result<Setup> {
        let facts = &self.facts;
        let containerd = self.runtime.as_ref().and_then(|runtime| runtime.version(facts));
        let kubelet = self.release.as_ref().map(|release| release.version);
        // An earlier containerd cannot read version 0.7 of CDI, which NVIDIA's toolkit writes.
        for (name, version, first) in
            [("containerd", containerd, Version(1, 7, 16)), ("kubelet", kubelet, Version(1, 29, 0))]
        {
            if let Some(version) = version.filter(|version| *version < first) {
                return Err(Problem::new(
                    "cannot give GPUs to containers",
                    format!("{name} {version} cannot use NVIDIA's CDI devices"),
                    format!("Use {name} {first} or later."),
                ));
            }
        }
        nvidia::setup(&facts.os, facts.arch, &facts.kernel, &facts.nvidia, wanted)
    }
}

fn gpus(inputs: &Inputs) -> Built {
    let Some(wanted) = inputs.config()?.nvidia else { return Ok(Vec::new()) };
    // Trouble with the GPUs must not stop the repair of the node.
    let mut resources = software(inputs, inputs.gpu_setup(wanted).map_err(Stop::Contested)?);
    let plugin = if wanted.device_plugin { "on" } else { "off" };
    let version = env!("CARGO_PKG_VERSION");
    // The version is there to restart the service when nodegraft is replaced.
    let mut settings = format!("{HEADER}# {version}\nNODEGRAFT_DEVICE_PLUGIN={plugin}\n");
    if inputs.facts.nvidia.switches.is_some() {
        settings += &format!("{}=1\n", nvidia::inventory::NVSWITCH_VARIABLE);
    }
    let [mut running, at_boot] = builders::service(GPU_UNIT, true);
    running.needs.extend(resources.iter().map(Resource::id).chain([Id::file(paths::AGENT)]));
    resources.extend([
        unit_file(GPU_UNIT, include_str!("../../../../systemd/nodegraft-gpu.service")),
        Resource::file("/etc/nodegraft/gpu.env", settings).restarts(GPU_UNIT),
        running,
        at_boot,
    ]);
    Ok(resources)
}

fn software(inputs: &Inputs, setup: Setup) -> Vec<Resource> {
    let found = &inputs.facts.nvidia;
    // What the node itself needs of the package manager goes first.
    let mut earlier = vec![Id::packages()];
    let guarded = containerd::PACKAGED.into_iter().chain([paths::AGENT]);
    earlier.extend(guarded.map(|path| Id::new(Kind::PackagedBinary, path)));

    let mut steps: Vec<Resource> = (setup.sources.into_iter())
        .map(|source| match source {
            RepositoryFile::File { path, text } => Resource::file(path, text),
            RepositoryFile::Key { path, url } => Spec::Key { path, url }.into(),
        })
        .collect();
    if found.avoids_gsp()
        && setup.choice.is_some_and(|choice| choice.modules == Modules::Proprietary)
    {
        let options = format!("{HEADER}options nvidia NVreg_EnableGpuFirmware=0\n");
        steps.push(Resource::file("/etc/modprobe.d/nodegraft-nvidia.conf", options));
    }
    steps.extend(
        setup.toolkit.into_iter().chain(setup.driver).map(|set| Spec::PackageSet(set).into()),
    );
    if setup.choice.is_some() {
        let blacklist = HEADER.to_owned() + NO_NOUVEAU;
        steps.push(Resource::file("/etc/modprobe.d/nodegraft-nouveau.conf", blacklist));
        if found.cards.iter().any(Card::is_taken) {
            steps.push(NOUVEAU.into());
        }
        if found.switches == Some(Switches::InfiniBand) {
            let at_boot = format!("{HEADER}ib_umad\n");
            steps.push(Resource::file("/etc/modules-load.d/nodegraft-nvidia.conf", at_boot));
            steps.push(Spec::Module("ib_umad".into()).into());
        }
    }
    for step in &mut steps {
        // nouveau must not go while there is no driver to follow it.
        step.holds_component =
            matches!(step.spec, Spec::PackageSet(_) | Spec::ModuleBlacklist { .. });
        step.needs.clone_from(&earlier);
        earlier.push(step.id());
    }
    steps
}

/// While the service cannot say what it sees, the labels stay as they are.
fn labels(inputs: &Inputs) -> Built {
    let config = inputs.config()?;
    if config.nvidia.is_none() {
        return Ok(Vec::new());
    }
    inputs.cluster()?;
    let inventory = inputs.facts.nvidia.inventory.as_ref().filter(|all| !all.gpus.is_empty());
    let labels = nvidia::labels(inventory.ok_or(Stop::Waiting("the list of GPUs"))?).into_iter();
    let labels = labels.filter(|(key, _)| !config.labels.contains_key(key));
    Ok(labels.map(|(key, value)| Spec::Label { key, value }.into()).collect())
}
