//! nodegraft itself: the program, its service, and what that service reads.

use super::{Built, Inputs, unit_file};
use crate::config::Provider;
use crate::paths::{self, AGENT_UNIT, KUBELET_UNIT};
use crate::resource::{Id, Resource, Spec};
use crate::{Secret, render};

pub fn software(inputs: &Inputs) -> Built {
    let program = Spec::Agent { path: paths::AGENT.into(), digest: inputs.facts.agent.clone() };
    let image_provider = Spec::Link {
        path: format!("{}/{}", paths::IMAGE_PROVIDER_DIR, paths::IMAGE_PROVIDER_NAME),
        target: paths::AGENT.into(),
    };
    Ok(vec![
        Resource::from(program).restarts(AGENT_UNIT).before(Id::unit(KUBELET_UNIT)),
        Resource::from(image_provider).before(Id::unit(KUBELET_UNIT)),
        unit_file(AGENT_UNIT, include_str!("../../../../systemd/nodegraft.service")),
    ])
}

pub fn service(inputs: &Inputs) -> Built {
    let (config, profile) = (inputs.config()?, inputs.profile()?);
    let mut resources = vec![
        // Settings that containerd refuses must not become the saved configuration.
        Resource::private_file(paths::CONFIG, config.text.clone())
            .needs(Id::file(paths::CONTAINERD_CONFIG)),
        Resource::private_file(paths::PROFILE, Secret::new(render::json(profile)))
            .restarts(AGENT_UNIT)
            .before(Id::unit(KUBELET_UNIT)),
    ];
    if let Provider::RolesAnywhere { aws_config_path, .. } = &config.provider {
        let body = format!(
            "region = {}\ncredential_process = {} credentials\n",
            profile.region,
            paths::AGENT
        );
        let text = format!("{}[default]\n{body}\n[profile hybrid]\n{body}", render::HEADER);
        resources.push(Resource::file(aws_config_path, text));
    }
    resources.extend(super::service(AGENT_UNIT, true));
    Ok(resources)
}
