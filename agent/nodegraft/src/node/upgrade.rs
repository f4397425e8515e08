use std::path::Path;

use engine::discover::UpgradeRequest;
use engine::linux;
use engine::ops::self_update::{self, AgentSource, Replaced, SelfUpdateOptions};
use engine::ops::upgrade::{self, Planned, UpgradeOptions, Upgraded};
use engine::state::StateDir;
use fleet::rollout::{NodeUpgrade, UpgradeReport, UpgradeResult};
use identity::Intent;
use model::config::{Artifacts, Config, Overrides};
use model::rollout::READY_TIMEOUT;
use model::runtime::UpgradeLimit;
use model::{paths, skips};

use crate::cli::{Upgrade, nodeadm};
use crate::failure::Failure;
use crate::output;

fn of_upgraded(Upgraded { name, from, to, changed, .. }: Upgraded) -> NodeUpgrade {
    let upgrade = if changed {
        NodeUpgrade::new(&name, UpgradeResult::Upgraded, "")
    } else {
        NodeUpgrade::new(&name, UpgradeResult::Unchanged, format!("it is at {to} already"))
    };
    NodeUpgrade { from: Some(from), to: Some(to), ..upgrade }
}

fn of_planned(planned: Planned) -> NodeUpgrade {
    let summary = planned.summary();
    let mut upgrade = of_upgraded(planned.outcome);
    if upgrade.result == UpgradeResult::Upgraded {
        upgrade.result = UpgradeResult::Planned;
        upgrade.message = summary;
    }
    NodeUpgrade { changes: Some(planned.changes), evictions: Some(planned.evictions), ..upgrade }
}

pub async fn run(arguments: Upgrade) -> Result<(), Failure> {
    if let Some(source) = &arguments.agent {
        return replace_agent(source, &arguments).await;
    }
    let version = arguments.version.as_deref().unwrap_or_default().parse()?;
    host::accounts::require_root("upgrade")?;
    let config = given_config(&arguments).await?;
    let Upgrade {
        skip,
        mirror,
        deletions,
        dry_run,
        timeout,
        wait_timeout,
        allow_downgrade,
        printing,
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
        containerd: if mirror.private_mode {
            UpgradeLimit::None
        } else if skip.has(skips::CONTAINERD_MAJOR) {
            UpgradeLimit::SameMajor
        } else {
            UpgradeLimit::Any
        },
    };
    let options = UpgradeOptions {
        request: Some(request),
        reboot: false,
        turn: None,
        cordon,
        evict,
        may_delete: deletions.allowed(),
        timeout,
        ready_timeout: wait_timeout,
    };
    let nodes = vec![if dry_run {
        of_planned(upgrade::preview(&machine, &options).await?)
    } else {
        of_upgraded(upgrade::upgrade(&machine, &options).await?)
    }];
    crate::console::finish();
    Ok(output::report(&UpgradeReport { nodes }, printing.output_format)?)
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
            overrides.proxy = host::proxy::of_environment();
            overrides.manifest = mirror.manifest()?;
        }
        Some(Artifacts::Manifest(_)) => overrides.manifest = mirror.manifest()?,
        Some(_) => {}
    }
    super::config::load(source, &overrides, false).await.map(Some)
}

async fn replace_agent(source: &str, arguments: &Upgrade) -> Result<(), Failure> {
    host::accounts::require_root("upgrade")?;
    let digest = arguments.sha256.as_deref().map(crate::commands::sha256).transpose()?;
    let source = AgentSource::Binary { location: source.into(), digest };
    let options = SelfUpdateOptions { source, timeout: arguments.wait_timeout };
    let Replaced { name, from, to, changed } =
        self_update::replace(&super::this_machine(options.timeout), &options).await?;
    crate::console::finish();
    let upgrade = if changed {
        NodeUpgrade::new(&name, UpgradeResult::Upgraded, "")
    } else {
        NodeUpgrade::new(&name, UpgradeResult::Unchanged, "it has that binary already")
    };
    let nodes = vec![NodeUpgrade { from, to: Some(to), ..upgrade }];
    Ok(output::report(&UpgradeReport { nodes }, arguments.printing.output_format)?)
}

pub async fn restore_agent() -> Result<(), Failure> {
    host::accounts::require_root("restore-agent")?;
    Ok(self_update::restore(&super::this_machine(std::time::Duration::ZERO)).await?)
}

pub async fn upgrade_agent_for_group() -> Result<(), Failure> {
    host::accounts::require_root("upgrade-agent-for-group")?;
    Ok(engine::ops::request::upgrade_agent(&super::this_machine(READY_TIMEOUT)).await?)
}
