//! The `nodegraft` binary: it reads the command line, and wires the other crates together.
//!
//! `commands` has those of a workstation, and builds for macOS too. `node` adds those that need Linux.

// Both have the same command line, so without `node` some flags and helpers have no reader.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod cli;
mod commands;
mod console;
#[cfg(target_os = "linux")]
mod daemon;
mod failure;
mod logging;
#[cfg(target_os = "linux")]
mod node;
mod output;
mod platform;
mod timeline;

use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command, nodeadm};
#[cfg(not(target_os = "linux"))]
use crate::commands::dispatch;
use crate::failure::Failure;
#[cfg(target_os = "linux")]
use crate::node::dispatch;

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
    #[cfg(target_os = "linux")]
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
    let result = runtime.block_on(dispatch(command));
    // Downloads that are no longer needed, and waits for a lock, must not hold up the exit.
    runtime.shutdown_background();
    result
}
