//! containerd from any of its sources, its configuration, and the pause image.

use std::path::Path;

use super::builders::{self, package, unit_file};
use super::component::Component;
use super::confinement;
use super::inputs::{Built, Inputs, Stop};
use super::teardown::{Cleanup, Residue, RevertRule, Stage, Teardown};
use crate::facts::Facts;
use crate::ledger::{Ledger, Prior};
use crate::os::PackageManager;
use crate::paths::{self, CONTAINERD_UNIT, KUBELET_UNIT};
use crate::render::HEADER;
use crate::resource::{Hook, Id, Kind, Package, Probe, Resource, Spec, Validator};
use crate::runtime::config_file::{self, Rendered, Sources};
use crate::runtime::fragments::Fragment;
use crate::runtime::{self, Override, Provision, SandboxSettings, Source};
use crate::skips::Skip;
use crate::state_file::{Format, NeededBy, RebuildableState};
use crate::{Problem, Result, Secret, Version, release};

const DISTRO_PACKAGE: &str = "containerd";
const DOCKER_PACKAGE: &str = "containerd.io";

pub(super) const SOFTWARE: Component = Component {
    is_runtime: true,
    reverts: &[
        RevertRule::of(Kind::Package, DISTRO_PACKAGE),
        RevertRule::of(Kind::Package, DOCKER_PACKAGE),
    ],
    residue,
    ..Component::software("containerd", software)
};

pub(super) const PACKAGED_BINARIES: Component =
    Component::node("containerd-programs", packaged_binaries);

pub(super) const SERVICE: Component = Component {
    is_runtime: true,
    held: owners_config,
    config_is_skippable: true,
    reverts: &[RevertRule { resumes: true, ..RevertRule::of(Kind::Unit, CONTAINERD_UNIT) }],
    ..Component::node("containerd-service", service)
};

pub(super) const REGISTRIES: Component = Component::node("containerd-registries", registries);

pub(super) const OPEN_FILES: Component =
    Component { held: open_files_beside_own_limit, ..Component::node("open-files", open_files) };

pub(super) const PAUSE_IMAGE: Component = Component::node("pause-image", pause_image);

/// Whether containerd would leave the machine with us.
pub fn is_ours(ledger: &Ledger) -> bool {
    let has = |kind, name: &str| ledger.entries.contains_key(&Id::new(kind, name));
    let unit = ledger.entries.get(&Id::unit(CONTAINERD_UNIT));
    let ran_before = unit.is_some_and(|entry| entry.prior == Prior::Running);
    has(Kind::Package, DISTRO_PACKAGE)
        || has(Kind::Package, DOCKER_PACKAGE)
        || (has(Kind::Archive, "containerd") && !ran_before)
}

fn software(inputs: &Inputs) -> Built {
    let facts = &inputs.facts;
    let from_package = |name, repository_files| {
        let conffile = Some(paths::CONTAINERD_CONFIG);
        package(Package { repository_files, conffile, ..Package::new(name) })
            .before(Id::unit(CONTAINERD_UNIT))
    };
    Ok(match &inputs.runtime()?.provision {
        Provision::None => Vec::new(),
        Provision::Distro { .. } => vec![from_package(DISTRO_PACKAGE, Vec::new())],
        Provision::Docker { key } => {
            let repository = docker_repository(facts, key.as_deref());
            let files = repository.iter().map(Resource::id).collect();
            let repository = repository.into_iter().map(|file| file.before(Id::packages()));
            repository.chain([from_package(DOCKER_PACKAGE, files)]).collect()
        }
        Provision::Upstream { containerd, runc } => {
            let binaries = Spec::Archive {
                directory: paths::LOCAL_BIN_DIR.into(),
                download: runtime::containerd_download(*containerd, facts.arch),
                folder: "bin",
                skip: &["containerd-stress"],
            };
            let runc = Spec::Binary {
                path: "/usr/local/sbin/runc".into(),
                download: runtime::runc_download(*runc, facts.arch),
            };
            vec![
                Resource::from(binaries).restarts(CONTAINERD_UNIT),
                Resource::from(runc).before(Id::unit(KUBELET_UNIT)),
                unit_file(CONTAINERD_UNIT, include_str!("../../../../systemd/containerd.service")),
            ]
        }
    })
}

pub(super) const PACKAGED: [&str; 4] =
    ["/usr/bin/containerd", "/usr/bin/containerd-shim-runc-v2", "/usr/bin/runc", "/usr/sbin/runc"];

fn packaged_binaries(inputs: &Inputs) -> Built {
    if matches!(inputs.runtime()?.provision, Provision::Upstream { .. } | Provision::None) {
        return Ok(Vec::new());
    }
    let guarded = PACKAGED.map(|path| {
        let binary = Resource::from(Spec::PackagedBinary(path)).needs(Id::packages());
        // A first join only takes copies, for which nothing has to wait.
        if inputs.first_join { binary } else { binary.before(Id::unit(CONTAINERD_UNIT)) }
    });
    Ok(guarded.into())
}

/// The names are ours, so that the host's own entry for Docker can be told from this one.
fn docker_repository(facts: &Facts, key: Option<&str>) -> Vec<Resource> {
    const KEY: &str = "/etc/apt/keyrings/nodegraft-docker.asc";
    let os = &facts.os;
    let url = runtime::docker_repository(os);
    match (os.package_manager(), key) {
        // apt refuses one repository under two keys.
        _ if facts.docker_repository => Vec::new(),
        (PackageManager::Apt, None) => Vec::new(),
        (PackageManager::Apt, Some(key)) => {
            let line =
                format!("deb [arch={} signed-by={KEY}] {url} {} stable", facts.arch, os.codename);
            let list = Resource::file(
                "/etc/apt/sources.list.d/nodegraft-docker.list",
                format!("{HEADER}{line}\n"),
            );
            vec![Resource::file(KEY, key), list.needs(Id::file(KEY))]
        }
        (PackageManager::Dnf, _) => {
            let text = format!(
                "{HEADER}[nodegraft-docker]\nname=Docker's containerd\nbaseurl={url}/{}/$basearch/stable\n\
                 includepkgs=containerd.io\nenabled=1\ngpgcheck=1\ngpgkey={url}/gpg\n",
                os.release
            );
            vec![Resource::file("/etc/yum.repos.d/nodegraft-docker.repo", text)]
        }
    }
}

impl Inputs {
    /// The inherited containerd settings that give way to the node's own.
    pub fn containerd_overrides(&self) -> Vec<Override> {
        configuration(self).map(|rendered| rendered.overrides).unwrap_or_default()
    }

    /// Whether `fragments` would give containerd other registries or runtime handlers than it has.
    pub fn containerd_would_differ(&self, fragments: &[Fragment]) -> bool {
        match (configuration(self), configuration_from(self, fragments)) {
            (Ok(now), Ok(then)) => now.registries_and_handlers() != then.registries_and_handlers(),
            _ => false,
        }
    }

    /// The text of the owner's `config.toml`, in the reconcile that replaces that file.
    pub fn containerd_config_to_keep(&self) -> Option<&str> {
        let is_skipped = self.config.as_ref()?.skips.contains(&Skip::Config);
        if is_skipped || !self.facts.containerd_config_is_owners {
            return None;
        }
        let mut fragments = self.facts.containerd_fragments.iter();
        let (_, text) = fragments.find(|(path, _)| path == paths::CONTAINERD_OWNER_CONFIG)?;
        Some(text)
    }
}

/// Once it is written, the copy of the owner's file is input, which no reconcile changes or removes.
fn owners_config(inputs: &Inputs) -> Option<Id> {
    let is_input = inputs.containerd_config_to_keep().is_none();
    is_input.then(|| Id::file(paths::CONTAINERD_OWNER_CONFIG))
}

pub(super) fn configuration(inputs: &Inputs) -> Result<Rendered, Stop> {
    configuration_from(inputs, &inputs.facts.containerd_fragments)
}

fn configuration_from(inputs: &Inputs, fragments: &[Fragment]) -> Result<Rendered, Stop> {
    let config = inputs.config()?;
    let runtime = inputs.runtime()?;
    let facts = &inputs.facts;
    let rendered = config_file::render(&Sources {
        runtime,
        version: runtime.version(facts),
        pause_image: &inputs.release()?.pause_image(&config.cluster.region, facts.fips),
        nvidia: config.nvidia.is_some(),
        config: &config.containerd.config,
        fragments,
        config_is_owners: facts.containerd_config_is_owners,
    })?;
    if rendered.socket != paths::CONTAINERD_SOCKET {
        return Err(Stop::Refused(Problem::new(
            "cannot apply the containerd settings",
            format!(
                "they move the socket from {}, where kubelet dials it",
                paths::CONTAINERD_SOCKET
            ),
            "Remove grpc.address from them.",
        )));
    }
    let runs_version_1 = facts.containerd.as_ref().is_some_and(|found| found.version.0 < 2);
    if runs_version_1 && !rendered.ignored_tls.is_empty() {
        return Err(Stop::Refused(Problem::new(
            "cannot move this machine to containerd 2",
            format!(
                "it would ignore the tls settings of {}, and pulls from there would fail",
                rendered.ignored_tls.join(", ")
            ),
            "Move them to spec.containerd.registries or /etc/containerd/certs.d/HOST/hosts.toml, or keep this containerd with spec.containerd.source: none.",
        )));
    }
    Ok(rendered)
}

fn service(inputs: &Inputs) -> Built {
    let source = inputs.runtime()?.source();
    let Rendered { text, is_private, .. } = configuration(inputs)?;
    let state = databases(&SandboxSettings::parse(&text));
    let mut file = if is_private {
        Resource::private_file(paths::CONTAINERD_CONFIG, Secret::new(text))
    } else {
        Resource::file(paths::CONTAINERD_CONFIG, text)
    };
    // containerd checks the file before it is put in place, and a package brings a file of its own.
    file = file.needs(match source {
        Source::Distro | Source::Docker => Id::packages(),
        Source::Upstream | Source::None => Id::new(Kind::Archive, "containerd"),
    });
    let copy = inputs.containerd_config_to_keep().map(|text| {
        Resource::private_file(paths::CONTAINERD_OWNER_CONFIG, Secret::new(text)).before(file.id())
    });
    let mut resources = Vec::from_iter(copy);
    resources.push(file.validated_by(Validator::RuntimeConfig).restarts(CONTAINERD_UNIT));
    let [running, autostart] = builders::service(CONTAINERD_UNIT, source == Source::Upstream);
    let running =
        running.before_change(Hook::SetAsideIfTorn(state)).before_change(confinement::relabel());
    resources.extend([running.probed_by(Probe::Cri), autostart]);
    Ok(resources)
}

/// containerd's database and its snapshotter's refer to each other, so they go together, and kubelet
/// pulls the images again. Other snapshotters keep data outside their directory.
pub fn databases(settings: &SandboxSettings) -> Vec<RebuildableState> {
    if settings.snapshotter != "overlayfs" {
        return Vec::new();
    }
    let [metadata, snapshots] = ["metadata.v1.bolt", "snapshotter.v1.overlayfs"]
        .map(|plugin| Path::new(&settings.root).join(format!("io.containerd.{plugin}")));
    vec![RebuildableState {
        files: vec![
            (metadata.join("meta.db"), Format::Bolt),
            (snapshots.join("metadata.db"), Format::Bolt),
        ],
        set_aside: vec![metadata, snapshots],
        needed_by: NeededBy::AnyContainer { root: settings.root.clone() },
    }]
}

/// containerd 2.4 is to drop these settings, and would then pull from the public registries. On a
/// joined node, where a package update may have brought it, that must not stop other repairs.
fn registries(inputs: &Inputs) -> Built {
    let is_later = inputs.runtime()?.version(&inputs.facts) >= Some(Version(2, 4, 0));
    if !is_later || !configuration(inputs)?.has_inline_mirrors() {
        return Ok(Vec::new());
    }
    let problem = Problem::new(
        "containerd's registry mirrors would not count",
        "they are under registry.mirrors, which containerd 2.4 and later no longer support",
        "Move each to spec.containerd.registries or /etc/containerd/certs.d/HOST/hosts.toml.",
    );
    Err(if inputs.first_join { Stop::Refused(problem) } else { Stop::Contested(problem) })
}

/// Its number lets a drop-in of the owner's win.
fn open_files_drop_in() -> String {
    paths::unit_file(&format!("{CONTAINERD_UNIT}.d/10-nodegraft-limits.conf"))
}

/// Pods inherit containerd's limit. The unit of containerd 2 sets none, which leaves them 1,024.
fn open_files(inputs: &Inputs) -> Built {
    inputs.wait_for_confirmed_agent()?;
    if inputs.runtime()?.source() == Source::Upstream {
        return Ok(Vec::new());
    }
    let text = format!("{HEADER}[Service]\nLimitNOFILE=65536:1048576\n");
    Ok(vec![Resource::file(open_files_drop_in(), text).restarts(CONTAINERD_UNIT)])
}

/// Running pods, and Docker's containers, may count on a higher limit that the unit already has.
fn open_files_beside_own_limit(inputs: &Inputs) -> Option<Id> {
    let has_own = inputs.facts.containerd.as_ref()?.limits_open_files;
    has_own.then(|| Id::file(open_files_drop_in()))
}

/// containerd cannot authenticate to ECR by itself, so the image is put there before any pod needs it.
fn pause_image(inputs: &Inputs) -> Built {
    let name = configuration(inputs)?.pause_image;
    let entry = runtime::registries::entry_for(&inputs.config()?.containerd.registries, &name);
    let is_public = name == release::UPSTREAM_PAUSE;
    let image =
        Resource::from(Spec::Image { name, is_public, has_registry_entry: entry.is_some() });
    Ok(vec![image.needs(Id::unit(CONTAINERD_UNIT)).before(Id::unit(KUBELET_UNIT))])
}

/// Images and snapshots go only with `--force`, and only from the default root directory.
fn residue(teardown: &Teardown) -> Vec<Residue> {
    let Teardown { ledger, removal, .. } = teardown;
    if !removal.brought_runtime || removal.keep_runtime {
        return Vec::new();
    }
    let mut cleanups = Vec::new();
    if removal.force && ledger.runtime.as_ref().is_some_and(|runtime| runtime.root.is_none()) {
        cleanups.push(Cleanup::Entries {
            directory: paths::CONTAINERD_ROOT.into(),
            chosen: |name| name.starts_with("io.containerd.") || name == "tmpmounts",
        });
    }
    let made_at_start = ["/opt/containerd/bin", "/opt/containerd/lib", "/opt/containerd"];
    cleanups.extend(made_at_start.map(|path| Cleanup::EmptyDirectory(path.into())));
    Stage::Reverted.removes(cleanups)
}
