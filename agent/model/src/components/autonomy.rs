//! The service that keeps a node's pods going while the cluster is out of reach.

use super::builders::{service, unit_file};
use super::component::{Component, Prune};
use super::inputs::{Built, Inputs};
use super::kubelet;
use super::teardown::{Cleanup, Residue, RevertRule, Stage, Teardown};
use crate::autonomy::AutonomySettings;
use crate::paths::{self, AUTONOMY_UNIT};
use crate::resource::{Id, Kind, Resource};
use crate::{Minor, render};

pub(super) const SERVICE: Component = Component {
    prune: Prune::SettingsAndUnits,
    reverts: &[RevertRule { then: Some(erase), ..RevertRule::of(Kind::Unit, AUTONOMY_UNIT) }],
    residue,
    state_files: &["autonomy.json"],
    ..Component::node("autonomy", resources)
};

fn erase() -> Cleanup {
    Cleanup::Tree(paths::AUTONOMY_DIR.into())
}

fn resources(inputs: &Inputs) -> Built {
    let config = inputs.config()?;
    if config.autonomy.is_none() {
        return Ok(Vec::new());
    }
    let settings = AutonomySettings {
        node_name: inputs.profile()?.node_name.clone(),
        kubelet_root: kubelet::root_directory(Some(config)),
        cluster_domain: crate::kubelet::cluster_domain(inputs.cluster()?, &config.kubelet),
        may_change_pull_policy: inputs.release()?.version.minor() >= Minor(1, 31),
    };
    let settings = render::stored(AutonomySettings::FORMAT, &settings);
    let unit = include_str!("../../../../systemd/nodegraft-autonomy.service");
    let [running, at_boot] = service(AUTONOMY_UNIT, true);
    Ok(vec![
        Resource::file(AutonomySettings::PATH, settings).restarts(AUTONOMY_UNIT),
        unit_file(AUTONOMY_UNIT, unit),
        running.needs(Id::file(paths::AGENT)).needs(Id::file(paths::PROFILE)),
        at_boot,
    ])
}

fn residue(_: &Teardown) -> Vec<Residue> {
    Stage::BeforePods.removes([Cleanup::Unit(AUTONOMY_UNIT), erase()])
}
