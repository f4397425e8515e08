use std::path::Path;

use engine::discover::UpgradeRequest;
use engine::linux;
use engine::ops::self_update::{self, Replaced, SelfUpdateOptions};
use engine::ops::upgrade::{self, Planned, UpgradeOptions, Upgraded};
use engine::state::StateDir;
use identity::Intent;
use model::config::{Artifacts, Config, Overrides};
use model::plan::Step;
use model::runtime::Leeway;
use model::{Version, paths, skips};
use serde::Serialize;

use crate::cli::{Upgrade, nodeadm};
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, row};

#[derive(Serialize)]
pub struct Outcomes {
    pub nodes: Vec<Outcome>,
}

#[derive(Default, Serialize)]
pub struct Outcome {
    pub name: String,
    pub from: Option<Version>,
    pub to: Option<Version>,
    pub result: String,
    pub message: String,
    /// These two are known only to a dry run on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Step>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evictions: Option<Vec<String>>,
}

impl From<Upgraded> for Outcome {
    fn from(Upgraded { name, from, to, changed }: Upgraded) -> Self {
        let (result, message) = if changed {
            ("upgraded".into(), String::new())
        } else {
            ("unchanged".into(), format!("it is at {to} already"))
        };
        Self { name, from: Some(from), to: Some(to), result, message, ..Self::default() }
    }
}

impl From<Planned> for Outcome {
    fn from(planned: Planned) -> Self {
        let summary = planned.outcome.changed.then(|| planned.summary());
        let mut outcome = Self::from(planned.outcome);
        if let Some(summary) = summary {
            outcome.result = "planned".into();
            outcome.message = summary;
        }
        Self { changes: Some(planned.changes), evictions: Some(planned.evictions), ..outcome }
    }
}

pub async fn run(arguments: Upgrade) -> Result<(), Failure> {
    if let Some(program) = &arguments.agent {
        return replace_agent(program, &arguments).await;
    }
    let version = arguments.version.as_deref().unwrap_or_default().parse()?;
    if let Some(selector) = &arguments.selector {
        return super::rollout::run(version, selector, &arguments).await;
    }
    if arguments.ssh.is_used() {
        return super::hosts::upgrade(arguments).await;
    }
    host::detect::require_root("upgrade")?;
    let config = given_config(&arguments).await?;
    let Upgrade {
        skip,
        mirror,
        deletions,
        dry_run,
        timeout,
        wait_timeout,
        allow_downgrade,
        to: printed,
        ..
    } = arguments;
    skip.warn_of_others("upgrade", &[skips::PODS, skips::NODE, skips::CONTAINERD_MAJOR]);
    let manifest = mirror.manifest()?;
    let machine = super::this_machine(wait_timeout);
    match &config {
        Some(config)
            if !dry_run
                && linux::adoption_is_due()
                && Path::new(paths::KUBELET_CONFIG).exists() =>
        {
            let joined = machine.join(config, Intent::Unstated).await?;
            joined.wait(wait_timeout).await?;
        }
        _ => linux::check_is_adopted("upgrade")?,
    }
    if nodeadm::is_called("nodeadm") && !Path::new(paths::STATE_DIR).exists() {
        return Ok(output::line("Nothing is installed, so there is nothing to upgrade.")?);
    }
    let evict = !skip.has(skips::PODS);
    let cordon = evict || !skip.has(skips::NODE);
    let request = UpgradeRequest {
        version,
        config,
        downgrade: allow_downgrade,
        manifest,
        containerd: match (mirror.private_mode, skip.has(skips::CONTAINERD_MAJOR)) {
            (true, _) => Leeway::None,
            (_, true) => Leeway::SameMajor,
            _ => Leeway::Any,
        },
    };
    let options = UpgradeOptions {
        request,
        cordon,
        evict,
        may_delete: deletions.allowed(),
        timeout,
        ready_timeout: wait_timeout,
    };
    let nodes = vec![if dry_run {
        upgrade::preview(&machine, &options).await?.into()
    } else {
        upgrade::upgrade(&machine, &options).await?.into()
    }];
    crate::console::finish();
    Ok(output::report(&Outcomes { nodes }, printed.output_format)?)
}

/// The join may have taken settings from its environment and its flags, and those stay.
async fn given_config(
    Upgrade { source, skip, mirror, .. }: &Upgrade,
) -> Result<Option<Config>, Failure> {
    if source.config_source.is_none() {
        return Ok(None);
    }
    let mut overrides = Overrides {
        skips: skip.lasting(),
        image_provider: nodeadm::image_provider()?,
        ..Overrides::default()
    };
    match StateDir::system().config_in_force().map(|config| config.artifacts) {
        // This command is the one that adopts the machine.
        None => {
            overrides.proxy = host::net::proxy::of_environment();
            overrides.manifest = mirror.manifest()?;
        }
        Some(Artifacts::Manifest(_)) => overrides.manifest = mirror.manifest()?,
        Some(_) => {}
    }
    super::config::load(source, &overrides, false).await.map(Some)
}

async fn replace_agent(program: &str, arguments: &Upgrade) -> Result<(), Failure> {
    host::detect::require_root("upgrade")?;
    let digest = arguments.sha256.as_deref().map(super::sha256).transpose()?;
    let options =
        SelfUpdateOptions { source: program.into(), digest, timeout: arguments.wait_timeout };
    let Replaced { name, from, to, changed } =
        self_update::replace(&super::this_machine(options.timeout), &options).await?;
    crate::console::finish();
    let (result, message) = match changed {
        true => ("upgraded".into(), String::new()),
        false => ("unchanged".into(), "it has that program already".into()),
    };
    let nodes = vec![Outcome { name, from, to: Some(to), result, message, ..Outcome::default() }];
    Ok(output::report(&Outcomes { nodes }, arguments.to.output_format)?)
}

pub async fn restore_agent() -> Result<(), Failure> {
    host::detect::require_root("restore-agent")?;
    Ok(self_update::restore(&super::this_machine(std::time::Duration::ZERO)).await?)
}

impl Report for Outcomes {
    fn rows(&self) -> Vec<Vec<String>> {
        let nodes = self.nodes.iter().map(|node| {
            row([&node.name, &or_dash(node.from), &or_dash(node.to), &node.result, &node.message])
        });
        [row([&"NODE", &"FROM", &"TO", &"RESULT", &"MESSAGE"])].into_iter().chain(nodes).collect()
    }
}
