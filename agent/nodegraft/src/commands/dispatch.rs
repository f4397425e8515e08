//! From the command line to a workstation's command.

use super::{
    RUN_IT_THERE, bundle, cloud_init, config, hosts, hub, manual, needs_linux, nodes, policy,
    remove, rollout, setup, sync_artifacts,
};
use crate::cli::{Command, ConfigCommand, PolicyCommand};
use crate::failure::Failure;

pub async fn dispatch(command: Command) -> Result<(), Failure> {
    match command {
        Command::Add(arguments) => hosts::add(*arguments).await,
        Command::Setup(arguments) => setup::run(*arguments).await,
        Command::Remove(arguments) => remove::run(arguments).await,
        Command::Nodes(arguments) => nodes::run(arguments).await,
        Command::Upgrade(arguments) => match arguments.rollout.selection() {
            Some(selection) => rollout::upgrade(selection, &arguments).await,
            None if arguments.ssh.is_used() => hosts::upgrade(arguments).await,
            None if arguments.agent.is_some() => Err(needs_linux("Name the nodes with --host.")),
            None => Err(needs_linux("Name the nodes with --host or --selector.")),
        },
        Command::Reboot(arguments) => match arguments.rollout.selection() {
            Some(selection) => rollout::reboot(selection, &arguments).await,
            None => Err(needs_linux("Name the nodes with --node or --selector.")),
        },
        Command::CloudInit(arguments) => cloud_init::run(arguments).await,
        Command::Bundle(arguments) => bundle::run(arguments).await,
        Command::SyncArtifacts(arguments) => sync_artifacts::run(arguments).await,
        Command::Config(ConfigCommand::Check { source }) => config::check(&source).await,
        Command::Config(ConfigCommand::Schema { hub }) => config::print_schema(hub),
        Command::Policy(PolicyCommand::Explain { source, destination, cluster, printing }) => {
            policy::explain(&source, &destination, &cluster, &printing).await
        }
        Command::Hub { config_source, command } => hub::run(&config_source, command).await,
        Command::Completions { shell } => manual::completions(shell),
        Command::ManPages { directory } => manual::pages(&directory),
        Command::Init(_) => Err(needs_linux("Join it over SSH with `nodegraft add --host HOST`.")),
        Command::Uninstall(_) => Err(needs_linux("Use `nodegraft remove --host HOST`.")),
        _ => Err(needs_linux(RUN_IT_THERE)),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::Cli;

    #[tokio::test]
    async fn a_nodes_command_is_refused_with_the_way_to_do_it_from_here() {
        for (line, fix) in [
            ("init -c node.yaml", "nodegraft add --host"),
            ("uninstall", "nodegraft remove --host"),
            ("upgrade 1.34", "--host or --selector"),
            ("upgrade --agent ./nodegraft", "with --host"),
            ("reboot", "--node or --selector"),
            ("status", "run it there"),
            ("policy status", "run it there"),
            ("hub run", "run it there"),
            ("hub status", "run it there"),
        ] {
            let cli = Cli::parse_from(["nodegraft"].into_iter().chain(line.split(' ')));
            let Err(Failure::Problem(problem)) = dispatch(cli.command).await else {
                panic!("`{line}` is not refused")
            };
            assert!(problem.cause.contains("on the Linux machine itself"), "{line}: {problem}");
            assert!(problem.fix.contains(fix), "{line}: {problem}");
        }
    }
}
