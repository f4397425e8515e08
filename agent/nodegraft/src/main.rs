//! The `nodegraft` binary: it reads the command line, and wires the other crates together.

mod cli;
mod commands;
mod console;
mod daemon;
mod failure;
mod logging;
mod output;
mod summary;
mod timeline;

use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command, ConfigCommand, nodeadm};
use crate::failure::Failure;

fn main() -> ExitCode {
    if let Some(code) = fleet::ssh::askpass::answer_if_called() {
        return code;
    }
    let cli = if nodeadm::is_called(model::paths::IMAGE_PROVIDER_NAME) {
        Cli { verbose: false, command: Command::ImageCredentials }
    } else if nodeadm::is_called(model::paths::CNI_PLUGIN_NAME) {
        Cli { verbose: false, command: Command::Cni }
    } else {
        Cli::parse_from(nodeadm::translated(std::env::args_os()))
    };
    // A dynamically linked build can load NVML itself.
    if !cfg!(target_feature = "crt-static") && matches!(cli.command, Command::GpuService) {
        return gpu::run();
    }
    logging::start(cli.verbose, matches!(cli.command, Command::Init(_)));
    let result = run(cli.command);
    console::finish();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Reported) => ExitCode::FAILURE,
        Err(failure) => {
            tracing::error!("{failure}");
            failure.write_for_caller();
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<(), Failure> {
    // Downloads and the hub gain from more threads. `token` must start fast, and services stay small.
    let mut builder = match command {
        Command::Init(_)
        | Command::Install(_)
        | Command::Upgrade(_)
        | Command::Bundle(_)
        | Command::SyncArtifacts(_)
        | Command::Hub { .. } => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build().map_err(|error| {
        model::Problem::new(
            "cannot start",
            error.to_string(),
            "Check the limits on threads and open files.",
        )
    })?;
    let result = runtime.block_on(async {
        match command {
            Command::Init(arguments) => commands::init::run(arguments).await,
            Command::Install(arguments) => commands::install::run(arguments).await,
            Command::Status(printing) => commands::repair::status(&printing).await,
            Command::Repair(arguments) => commands::repair::run(arguments).await,
            Command::Debug(arguments) => commands::debug::run(arguments).await,
            Command::Upgrade(arguments) => commands::upgrade::run(arguments).await,
            Command::Uninstall(arguments) => commands::uninstall::run(arguments).await,
            Command::Add(arguments) => commands::hosts::add(arguments).await,
            Command::Bundle(arguments) => commands::bundle::run(arguments).await,
            Command::SyncArtifacts(arguments) => commands::sync_artifacts::run(arguments).await,
            Command::RestoreAgent => commands::upgrade::restore_agent().await,
            Command::CheckClone => Ok(identity::check_is_no_clone()?),
            Command::CleanSelfTest => Ok(engine::health::self_test::clean_up_after_kill().await?),
            Command::StopPodsAtShutdown => commands::shutdown::stop_pods().await,
            Command::CloudInit(arguments) => commands::cloud_init::run(arguments).await,
            Command::Remove(arguments) => commands::remove::run(arguments).await,
            Command::Config(ConfigCommand::Check { source }) => {
                commands::config::check(&source).await
            }
            Command::Overlay(command) => commands::overlay::run(command).await,
            Command::Policy(command) => commands::policy::run(command).await,
            Command::FirewallService => Ok(firewall::service::run(daemon::announce_ready).await?),
            Command::LoadChains => Ok(host::chains::load_saved().await?),
            Command::Cni => commands::cni::run().await,
            Command::Hub { config_source, command } => {
                commands::hub::run(&config_source, command).await
            }
            Command::Completions { shell } => commands::manual::completions(shell),
            Command::ManPages { directory } => commands::manual::pages(&directory),
            Command::GpuService => Err(Failure::from(model::Problem::new(
                "cannot start the GPU helper",
                host::embedded::become_gpu_helper(gpu::NAME).to_string(),
                "Use a nodegraft that `make dist` has built, and keep vm.memfd_noexec below 2.",
            ))),
            Command::Token => commands::credentials::token().await,
            Command::Credentials => commands::credentials::process().await,
            Command::ImageCredentials => commands::credentials::image().await,
            Command::Daemon { reconcile_once: false } => daemon::run().await,
            Command::Daemon { reconcile_once: true } => daemon::reconcile_once().await,
        }
    });
    // Downloads that are no longer needed, and waits for a lock, must not hold up the exit.
    runtime.shutdown_background();
    result
}
