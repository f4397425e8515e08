//! From the command line to the command of a node or a hub.

use super::{
    cni, controller, credentials, debug, hub, init, install, overlay, policy, reboot, repair,
    shutdown, uninstall, upgrade,
};
use crate::cli::{Command, HubCommand, PolicyCommand};
use crate::failure::Failure;
use crate::{commands, daemon};

/// Any other command is a workstation's, and goes on to [`commands::dispatch`].
pub async fn dispatch(command: Command) -> Result<(), Failure> {
    match command {
        Command::Init(arguments) => init::run(arguments).await,
        Command::Install(arguments) => install::run(arguments).await,
        Command::Status(printing) => repair::status(&printing).await,
        Command::Repair(arguments) => repair::run(arguments).await,
        Command::Debug(arguments) => debug::run(arguments).await,
        Command::Upgrade(arguments) if !arguments.is_remote() => upgrade::run(arguments).await,
        Command::Reboot(arguments) if !arguments.is_remote() => reboot::run(arguments).await,
        Command::Uninstall(arguments) => uninstall::run(arguments).await,
        Command::RestoreAgent => upgrade::restore_agent().await,
        Command::UpgradeAgentForGroup => upgrade::upgrade_agent_for_group().await,
        Command::CheckClone => Ok(identity::check_is_no_clone()?),
        Command::CleanSelfTest => Ok(engine::health::self_test::clean_up_after_kill().await?),
        Command::StopPodsAtShutdown => shutdown::stop_pods().await,
        Command::Overlay(command) => overlay::run(command).await,
        Command::Policy(PolicyCommand::Status(printing)) => policy::status(&printing).await,
        Command::FirewallService => Ok(firewall::service::run(daemon::announce_ready).await?),
        Command::AutonomyService => Ok(autonomy::service::run().await?),
        Command::AutonomyStopped => Ok(autonomy::service::after_stop().await?),
        Command::LoadChains => Ok(host::chains::load_saved().await?),
        Command::Cni => cni::run().await,
        Command::Hub { config_source, command: HubCommand::Run } => hub::run(&config_source).await,
        Command::Hub { config_source, command: HubCommand::Check { cluster, printing, .. } }
            if commands::hub::acts_as_hub(&config_source, &cluster) =>
        {
            hub::check(&config_source, &printing).await
        }
        Command::Hub { command: HubCommand::Status(printing), .. } => hub::status(&printing).await,
        Command::Hub { command: HubCommand::Reload, .. } => hub::reload().await,
        Command::Controller { kubeconfig, metrics_listen } => {
            controller::run(kubeconfig.as_deref(), metrics_listen).await
        }
        Command::GpuService => Err(Failure::from(model::Problem::new(
            "cannot start the GPU helper",
            host::embedded::become_gpu_helper(gpu::NAME).to_string(),
            "Use a nodegraft that `make dist` has built, and keep vm.memfd_noexec below 2.",
        ))),
        Command::Token => credentials::token().await,
        Command::Credentials => credentials::process().await,
        Command::ImageCredentials => credentials::image().await,
        Command::Daemon { reconcile_once: false } => daemon::run().await,
        Command::Daemon { reconcile_once: true } => daemon::reconcile_once().await,
        other => commands::dispatch(other).await,
    }
}
