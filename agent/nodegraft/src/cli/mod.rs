//! The command line.

mod flags;
mod kubeadm;
mod node;
pub mod nodeadm;
mod setup;
mod workstation;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

pub use self::flags::{ClusterFlags, ConfigSource, DrainDeletions, OutputFlags, RolloutFlags, Ssh};
pub use self::node::{Debug, Init, Install, Reboot, Repair, Uninstall, Upgrade};
pub use self::nodeadm::Mirror;
pub use self::setup::Setup;
pub use self::workstation::{Add, Bundle, CloudInit, JoinFlags, Nodes, Remove, SyncArtifacts};

/// Turns a Linux machine into a Kubernetes node.
#[derive(Parser)]
#[command(name = "nodegraft", version, max_term_width = 100)]
pub struct Cli {
    /// Also log each command that is run, and each retry
    #[arg(short, long, global = true)]
    pub verbose: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Install what is missing, join the cluster and wait until the node is Ready
    #[command(alias = "join")]
    Init(Init),
    /// Install the software only, as in an image build
    Install(Install),
    /// Show the node's health and drift; exit with 1 if something is wrong
    Status(OutputFlags),
    /// Repair what has drifted, now
    Repair(Repair),
    /// Check everything that the node depends on, and say how to fix what fails
    Debug(Debug),
    /// Drain, move to another Kubernetes version, and roll back if that is not healthy
    Upgrade(Upgrade),
    /// Drain, reboot, and uncordon once the node is healthy again
    Reboot(Reboot),
    /// Leave the cluster, and undo what nodegraft did to this machine
    Uninstall(Uninstall),
    /// From a workstation, prepare a cluster for nodes
    Setup(Box<Setup>),
    /// From a workstation, join machines over SSH
    Add(Box<Add>),
    /// From a workstation, list the nodes with their health, or show one
    Nodes(Nodes),
    /// From a workstation, uninstall over SSH, or retire a machine that is dead or stolen
    Remove(Remove),
    /// Print user data that joins a machine at its first boot
    CloudInit(CloudInit),
    /// Pack everything that a join would download into one file
    Bundle(Bundle),
    /// Copy a release into your own S3 bucket, and write its manifest
    SyncArtifacts(SyncArtifacts),
    /// Work with a configuration
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Look at the overlay from this node
    #[command(subcommand)]
    Overlay(OverlayCommand),
    /// See what NetworkPolicies allow and deny
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Run or manage the overlay's hub
    Hub {
        /// The HubConfig: a path, file://PATH, or - for standard input
        #[arg(short, long, value_name = "SOURCE", global = true, default_value = model::paths::HUB_CONFIG)]
        config_source: String,
        #[command(subcommand)]
        command: HubCommand,
    },
    /// Lead the rollouts of NodeGroups, in a cluster that has no hub
    Controller {
        /// Use this kubeconfig, and not the pod's service account
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<String>,
        /// Serve metrics at this IP address and port
        #[arg(long, value_name = "ADDRESS")]
        metrics_listen: Option<std::net::SocketAddr>,
    },
    /// Print the node's Kubernetes credential, as an ExecCredential
    Token,
    /// Print the node's AWS credentials, in the format of credential_process
    Credentials,
    /// Print a script that completes nodegraft's commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory (the packages' build runs this)
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    /// Take back an unfinished `upgrade --agent` (nodegraft-rollback.service runs this)
    #[command(hide = true)]
    RestoreAgent,
    /// Install the agent that the node's NodeGroup names (the daemon runs this)
    #[command(hide = true)]
    UpgradeAgentForGroup,
    /// Fail if the node's identity was made on another machine (kubelet.service runs this)
    #[command(hide = true)]
    CheckClone,
    /// Wait for a self-test, and remove what it has left (the test runs this)
    #[command(hide = true)]
    CleanSelfTest,
    /// Stop the pods if the machine is shutting down (kubelet.service runs this)
    #[command(hide = true)]
    StopPodsAtShutdown,
    /// Watch the GPUs and offer them to kubelet (nodegraft-gpu.service runs this)
    #[command(hide = true)]
    GpuService,
    /// Enforce NetworkPolicy (nodegraft-firewall.service runs this)
    #[command(hide = true)]
    FirewallService,
    /// Keep the pods going without the cluster (nodegraft-autonomy.service runs this)
    #[command(hide = true)]
    AutonomyService,
    /// Send kubelet back to the cluster (nodegraft-autonomy.service runs this when it ends)
    #[command(hide = true)]
    AutonomyStopped,
    /// Put the saved chains into iptables (nodegraft-iptables.service runs this)
    #[command(hide = true)]
    LoadChains,
    /// Connect or disconnect a pod (the container runtime runs this)
    #[command(hide = true)]
    Cni,
    /// Answer kubelet's request for ECR credentials
    #[command(hide = true)]
    ImageCredentials,
    /// Join, repair and renew credentials (nodegraft.service runs this)
    Daemon {
        /// Run one reconcile for the daemon, which gives the Node on standard input
        #[arg(long, hide = true)]
        reconcile_once: bool,
    },
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Report every mistake in a configuration, with its line and field
    Check {
        #[command(flatten)]
        source: ConfigSource,
    },
    /// Print the JSON Schema of a NodeConfig, with which an editor completes and checks it
    Schema {
        /// Print that of a HubConfig
        #[arg(long)]
        hub: bool,
    },
}

#[derive(Subcommand)]
pub enum OverlayCommand {
    /// List the peers, with the path to each and the reason for it
    Status(OutputFlags),
    /// Probe one peer now
    Ping {
        /// Its name, host name or overlay address
        peer: String,
        #[command(flatten)]
        printing: OutputFlags,
    },
    /// Find out what this machine's network allows
    Netcheck(OutputFlags),
    /// Make the interface, routes and rules (nodegraft-overlay.service runs this)
    #[command(hide = true)]
    Prepare,
    /// Carry the overlay's traffic (nodegraft-overlay.service runs this)
    #[command(hide = true)]
    Run {
        /// As spec.overlay.portMapping
        #[arg(long, env = "NODEGRAFT_PORT_MAPPING")]
        port_mapping: bool,
        /// As spec.overlay.portProbing
        #[arg(long, env = "NODEGRAFT_PORT_PROBING")]
        port_probing: bool,
    },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// From a workstation, say whether a connection is allowed and by which policy; exit with 1 if not
    Explain {
        /// A pod as NAMESPACE/NAME, or an IPv4 address
        source: fleet::policy::Target,
        /// The same, with a port and optionally a protocol, as in shop/db:5432 or 10.0.0.2:53/udp
        #[arg(value_name = "DESTINATION:PORT")]
        destination: fleet::policy::Destination,
        #[command(flatten)]
        cluster: Box<ClusterFlags>,
        #[command(flatten)]
        printing: OutputFlags,
    },
    /// On a node, list the isolated pods and the connections that were denied lately
    Status(OutputFlags),
}

#[derive(Subcommand)]
pub enum HubCommand {
    /// Enrol nodes, relay for them, and forward between them and this network
    Run,
    /// Check the hub's credentials, RBAC permissions, route tables, interface and CIDRs; from a
    /// workstation, have every hub do so
    Check {
        #[command(flatten)]
        cluster: Box<ClusterFlags>,
        /// From a workstation, how long to wait for the hubs' answers
        #[arg(long, value_name = "DURATION", default_value = "45s", value_parser = flags::limit)]
        timeout: std::time::Duration,
        #[command(flatten)]
        printing: OutputFlags,
    },
    /// Print the custom resources and RBAC rules that a hub needs
    Manifest {
        /// Print only what lets the hubs hold the pods of nodes with autonomy
        #[arg(long)]
        hold_pods: bool,
    },
    /// Show who is connected to the hub on this machine
    Status(OutputFlags),
    /// Have the hub on this machine read its configuration again, and say why if it cannot
    Reload,
    /// List the enrolled nodes and hubs
    Peers {
        #[command(flatten)]
        cluster: Box<ClusterFlags>,
        #[command(flatten)]
        printing: OutputFlags,
    },
    /// Cut a node off or retire a hub, and keep its name from enrolling again
    Revoke {
        /// Its name in `hub peers`, or a node's host name
        name: String,
        #[command(flatten)]
        cluster: Box<ClusterFlags>,
    },
    /// Let a revoked name enrol again
    Allow {
        /// Its name in `hub peers`, or a node's host name
        name: String,
        #[command(flatten)]
        cluster: Box<ClusterFlags>,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    /// A line for each name of a command, and for each argument.
    fn surface(command: &clap::Command, above: &str, lines: &mut Vec<String>) {
        let name = format!("{above}{}", command.get_name());
        lines.push(name.clone());
        lines.extend(command.get_all_aliases().map(|alias| format!("{above}{alias}")));
        for argument in command.get_arguments() {
            let longs = argument
                .get_long()
                .into_iter()
                .chain(argument.get_all_aliases().unwrap_or_default());
            let mut words: Vec<_> = longs.map(|long| format!("--{long}")).collect();
            words.extend(argument.get_short().map(|short| format!("-{short}")));
            words.extend(argument.get_action().takes_values().then(|| "VALUE".into()));
            words.extend(argument.is_required_set().then(|| "required".into()));
            words.extend(
                argument.get_default_values().iter().map(|value| format!("={}", value.display())),
            );
            lines.push(format!("{name} {}", words.join(" ")));
        }
        command.get_subcommands().for_each(|inner| surface(inner, &format!("{name} "), lines));
    }

    #[test]
    fn flags_for_other_machines_go_only_where_they_apply() {
        let is_valid = |line: &str| {
            let words = ["nodegraft"].into_iter().chain(line.split(' '));
            super::Cli::command().try_get_matches_from(words).is_ok()
        };
        for line in [
            "upgrade 1.34 -l a=b --max-unavailable 2 --timeout 1m --dry-run",
            "upgrade --cancel --node a",
            "upgrade 1.34 --cancel -l a=b",
            "upgrade --agent ./new --host a --wait-timeout 1m",
            "reboot --wait-timeout 1m --if-needed",
            "reboot --cancel -l a=b",
        ] {
            assert!(is_valid(line), "{line}");
        }
        for line in [
            "upgrade -l a=b",
            "upgrade --cancel",
            "upgrade 1.34 --cancel --host a",
            "upgrade --cancel --dry-run --node a",
            "upgrade --agent ./new --node a",
            "upgrade --agent ./new --kubeconfig k",
            "upgrade 1.34 --node a --host b",
            "upgrade 1.34 --node a --skip pod-validation",
            "upgrade 1.34 --node a --wait-timeout 1m",
            "reboot --cancel",
            "reboot --cancel --dry-run",
            "reboot --cancel --wait-timeout 1m",
            "reboot --kubeconfig k",
            "reboot --kubeconfig k --wait-timeout 1m",
            "reboot --node a --wait-timeout 1m",
            "nodes a -l a=b",
        ] {
            assert!(!is_valid(line), "{line}");
        }
    }

    #[test]
    fn the_manuals_list_of_commands_is_current() {
        let options = clap_markdown::MarkdownOptions::new()
            .title("The command line".into())
            .show_footer(false);
        let page = clap_markdown::help_markdown_custom::<super::Cli>(&options).replacen(
            "This document contains the help content for the `nodegraft` command-line program.",
            "This page is generated from the code. [Commands](commands.md) says more of what they do and print.",
            1,
        );
        test_support::generated::assert_current("docs/command-line.md", &page);
    }

    #[test]
    fn the_commands_in_the_first_releases_manual_are_taken() {
        let commands = test_support::formats::fixture("1/commands.txt");
        for line in String::from_utf8_lossy(&commands).lines() {
            let parsed = super::Cli::command().try_get_matches_from(line.split(' '));
            assert!(parsed.is_ok(), "{line}: {parsed:?}");
        }
    }

    /// Scripts rely on these. A change may add to them, and take nothing away.
    #[test]
    fn commands_and_flags() {
        let mut lines = Vec::new();
        surface(&super::Cli::command(), "", &mut lines);
        insta::assert_snapshot!(lines.join("\n"));
    }
}
