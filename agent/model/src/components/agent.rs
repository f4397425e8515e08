//! nodegraft itself: the binary, its daemon, and what the daemon reads.

use super::builders::{self, unit_file};
use super::component::Component;
use super::inputs::{Built, Inputs};
use super::teardown::RevertRule;
use crate::config::Overrides;
use crate::ledger::Goal;
use crate::paths::{self, AGENT_UNIT, KUBELET_UNIT};
use crate::resource::{Id, Kind, Resource, Spec};
use crate::{Digest, Secret, render};

const UNIT_FILE: &str = "/etc/systemd/system/nodegraft.service";

pub const SOFTWARE: Component = Component {
    held: packaged_binary,
    reverts: &[
        RevertRule { stays_if_packaged: true, ..RevertRule::last(Kind::File, paths::AGENT) },
        RevertRule::last(Kind::File, UNIT_FILE),
    ],
    // `originals` is not among them, because it has the backups of the owner's files.
    state_files: &["cache", "ledger.json", "ledger.copy.json", "ledger.previous.json"],
    ..Component::software("agent", software)
};

pub const SERVICE: Component = Component {
    reverts: &[
        RevertRule::last(Kind::Unit, AGENT_UNIT),
        RevertRule::last(Kind::Autostart, AGENT_UNIT),
    ],
    state_files: &["flags.json", "identity", "spare", "pause.json", "retired.json"],
    ..Component::node("agent-service", service)
};

pub const RUN_BY: [&str; 5] =
    [AGENT_UNIT, paths::OVERLAY_UNIT, paths::FIREWALL_UNIT, paths::GPU_UNIT, paths::AUTONOMY_UNIT];

pub fn binary(digest: &Digest, source: Option<&str>) -> Resource {
    let source = source.map(str::to_owned);
    let spec = Spec::Agent { path: paths::AGENT.into(), digest: digest.clone(), source };
    Resource::from(spec).restarts(AGENT_UNIT).run_by(&RUN_BY)
}

fn software(inputs: &Inputs) -> Built {
    let image_provider = Spec::Link {
        path: format!("{}/{}", paths::IMAGE_PROVIDER_DIR, paths::IMAGE_PROVIDER_NAME),
        target: paths::AGENT.into(),
    };
    let unit = unit_file(AGENT_UNIT, include_str!("../../../../systemd/nodegraft.service"));
    Ok(vec![
        early(inputs, binary(&inputs.facts.agent, None).before(Id::unit(KUBELET_UNIT))),
        early(inputs, unit),
        Resource::from(image_provider).before(Id::unit(KUBELET_UNIT)),
    ])
}

/// It may be in the ledger from before the package came.
fn packaged_binary(inputs: &Inputs) -> Option<Id> {
    inputs.facts.packaged.then(|| Id::file(paths::AGENT))
}

/// Leaves the binary and our units to the package, where one has brought them.
pub fn beside_package(inputs: &Inputs, mut resource: Resource) -> Option<Resource> {
    const UNITS: [&str; 7] = [
        AGENT_UNIT,
        paths::AUTONOMY_UNIT,
        paths::IPTABLES_UNIT,
        paths::FIREWALL_UNIT,
        paths::GPU_UNIT,
        paths::OVERLAY_UNIT,
        paths::OVERLAY_SOCKET_UNIT,
    ];
    if !inputs.facts.packaged {
        return Some(resource);
    }
    match &mut resource.spec {
        Spec::Agent { .. } if inputs.goal == Goal::Joined => {
            return Some(Spec::PackagedBinary(paths::AGENT).into());
        }
        Spec::Agent { .. } => return None,
        Spec::File { path, .. } if UNITS.iter().any(|unit| *path == paths::unit_file(unit)) => {
            return None;
        }
        Spec::Running { unit, file } if UNITS.contains(&unit.as_str()) => {
            *file = Some(paths::packaged_unit_file(unit));
        }
        _ => {}
    }
    Some(resource)
}

/// A first join begins with what lets the next boot finish it.
fn early(inputs: &Inputs, resource: Resource) -> Resource {
    Resource { first: inputs.first_join, ..resource }
}

fn service(inputs: &Inputs) -> Built {
    let config = inputs.config()?;
    let profile = inputs.profile()?;
    let mut saved = Resource::private_file(paths::CONFIG, config.text.clone());
    let mut flags = (config.flags.as_ref())
        .map(|flags| Resource::private_file(Overrides::PATH, flags.to_stored()));
    // A run that is cut off between the two must not leave the file without its flags.
    saved.needs.extend(flags.as_ref().map(Resource::id));
    let [mut running, _] = builders::service(AGENT_UNIT, true);
    running.is_daemon = true;
    if inputs.first_join {
        // A join that fails is not taken up behind its user's back.
        running = running.needs(Id::unit(KUBELET_UNIT));
    } else {
        // Settings that containerd refuses must not replace ones that work.
        saved = saved.needs(Id::file(paths::CONTAINERD_CONFIG));
        flags = flags.map(|flags| flags.needs(Id::file(paths::CONTAINERD_CONFIG)));
    }
    let mut at_boot = Resource::from(Spec::Autostart(AGENT_UNIT.into()))
        .needs(Id::file(paths::AGENT))
        .needs(Id::file(UNIT_FILE));
    if inputs.first_join {
        at_boot.needs.push(saved.id());
    }
    let mut resources = vec![
        early(inputs, saved),
        early(inputs, at_boot),
        running,
        Resource::private_file(paths::PROFILE, Secret::new(render::json(profile)))
            .restarts(AGENT_UNIT)
            .before(Id::unit(KUBELET_UNIT)),
    ];
    resources.extend(flags.map(|flags| early(inputs, flags)));
    if let Some(aws_config_path) = config.aws_config_path() {
        let body = format!(
            "region = {}\ncredential_process = {} credentials\n",
            profile.region,
            paths::AGENT
        );
        let text = format!("{}[default]\n{body}\n[profile hybrid]\n{body}", render::HEADER);
        resources.push(Resource::file(aws_config_path, text));
    }
    Ok(resources)
}
