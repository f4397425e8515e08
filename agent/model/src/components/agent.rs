//! nodegraft itself: the program, its service, and what that service reads.

use super::{Built, Inputs, unit_file};
use crate::config::Overrides;
use crate::ledger::Goal;
use crate::paths::{self, AGENT_UNIT, KUBELET_UNIT};
use crate::resource::{Id, Resource, Spec};
use crate::{Digest, Secret, render};

pub const RUN_BY: [&str; 3] = [AGENT_UNIT, paths::OVERLAY_UNIT, paths::GPU_UNIT];

pub fn binary(digest: &Digest, source: Option<&str>) -> Resource {
    let source = source.map(str::to_owned);
    let spec = Spec::Agent { path: paths::AGENT.into(), digest: digest.clone(), source };
    Resource::from(spec).restarts(AGENT_UNIT).run_by(&RUN_BY)
}

pub fn software(inputs: &Inputs) -> Built {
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

/// Leaves the program and our units to the package, where one has brought them.
pub fn beside_package(inputs: &Inputs, mut resource: Resource) -> Option<Resource> {
    const UNITS: [&str; 4] =
        [AGENT_UNIT, paths::GPU_UNIT, paths::OVERLAY_UNIT, paths::OVERLAY_SOCKET_UNIT];
    match &mut resource.spec {
        _ if !inputs.facts.packaged => {}
        Spec::Agent { .. } => {
            return (inputs.goal == Goal::Joined)
                .then(|| Spec::PackagedProgram(paths::AGENT).into());
        }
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

pub fn service(inputs: &Inputs) -> Built {
    let (config, profile) = (inputs.config()?, inputs.profile()?);
    let mut saved = Resource::private_file(paths::CONFIG, config.text.clone());
    let mut flags = (config.flags.as_ref())
        .map(|flags| Resource::private_file(Overrides::PATH, flags.to_stored()));
    // A run that is cut off between the two must not leave the file without its flags.
    saved.needs.extend(flags.as_ref().map(Resource::id));
    let [mut running, _] = super::service(AGENT_UNIT, true);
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
        .needs(Id::file(paths::unit_file(AGENT_UNIT)));
    at_boot.needs.extend(inputs.first_join.then(|| saved.id()));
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
