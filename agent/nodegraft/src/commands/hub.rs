//! The `hub` commands that work through the cluster.

use std::path::Path;
use std::time::Duration;

use cluster::admin::Admin;
use cluster::manifest;
use cluster::overlay_peers::Records;
use fleet::hubs::{self, HubReport};
use fleet::peers::{self, PeerList};
use model::config::{self, HubConfig};
use model::{Problem, paths};
use serde::Serialize;

use crate::cli::{ClusterFlags, HubCommand, OutputFlags};
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, row};

pub async fn run(source: &str, command: HubCommand) -> Result<(), Failure> {
    Ok(match command {
        HubCommand::Manifest { hold_pods } => {
            output::line(if hold_pods { manifest::HOLD_PODS } else { manifest::HUB }.trim_end())
        }
        HubCommand::Check { cluster, timeout, printing } if !acts_as_hub(source, &cluster) => {
            return check(&connect(source, &cluster).await?, timeout, &printing).await;
        }
        HubCommand::Run | HubCommand::Check { .. } | HubCommand::Status(_) | HubCommand::Reload => {
            return Err(super::needs_linux(super::RUN_IT_THERE));
        }
        HubCommand::Peers { cluster, printing } => {
            let peers = peers::list(&connect(source, &cluster).await?).await?;
            output::report(&peers, printing.output_format)
        }
        HubCommand::Revoke { name, cluster } => {
            output::line(&peers::revoke(&connect(source, &cluster).await?, &name).await?)
        }
        HubCommand::Allow { name, cluster } => {
            output::line(&peers::allow(&connect(source, &cluster).await?, &name).await?)
        }
    }?)
}

/// Whether a HubConfig gives the credentials. A cluster that is named comes before it, and the current
/// kubeconfig after it. A file that this user may not look at still shows that the machine is a hub.
pub fn acts_as_hub(source: &str, flags: &ClusterFlags) -> bool {
    !flags.choice().is_named()
        && (source != paths::HUB_CONFIG || Path::new(source).try_exists().unwrap_or(true))
}

async fn connect(source: &str, flags: &ClusterFlags) -> Result<Admin, Failure> {
    let proxy = crate::platform::proxy();
    if acts_as_hub(source, flags) {
        return Ok(Admin::new(Records::open(&load(source).await?, &proxy).await?.client));
    }
    if source != paths::HUB_CONFIG {
        let cause = "both a HubConfig and a cluster are named";
        let fix = "Give either -c, or --cluster or --kubeconfig.";
        return Err(Problem::new("cannot tell which cluster is meant", cause, fix).into());
    }
    let choice = flags.choice();
    match choice.admin(&proxy).await {
        Err(problem) if !choice.is_named() => {
            let problem =
                problem.during(format!("no cluster is named, and {source} does not exist"));
            Err(problem.fixed_by("Give --cluster or --kubeconfig, or a HubConfig with -c.").into())
        }
        connected => Ok(connected?),
    }
}

pub async fn load(source: &str) -> Result<HubConfig, Failure> {
    let invalid = |diagnostics| Failure::InvalidConfig { source: source.to_owned(), diagnostics };
    config::read_hub(&artifacts::source::read(source).await?).map_err(invalid)
}

async fn check(admin: &Admin, patience: Duration, printing: &OutputFlags) -> Result<(), Failure> {
    let reports = HubReports { hubs: hubs::check(admin, patience).await? };
    if reports.hubs.is_empty() {
        let fix = "Run `nodegraft setup`. If a hub should be running, run `nodegraft hub check` on its machine.";
        return Err(Problem::new("the cluster has no hub", "none has registered in it", fix).into());
    }
    output::report(&reports, printing.output_format)?;
    if reports.hubs.iter().all(|hub| hub.problems().is_empty()) {
        Ok(())
    } else {
        Err(Failure::Reported)
    }
}

#[derive(Serialize)]
struct HubReports {
    hubs: Vec<HubReport>,
}

impl Report for HubReports {
    fn lines(&self) -> Vec<String> {
        let section = |hub: &HubReport| {
            let heading = match &hub.advertise {
                Some(address) => format!("{} at {address}", hub.name),
                None => hub.name.clone(),
            };
            format!("{heading}\n{}\n", output::table(&output::check_rows(&hub.checks())))
        };
        self.hubs.iter().map(section).collect()
    }
}

impl Report for PeerList {
    fn rows(&self) -> Vec<Vec<String>> {
        let peers = self.peers.iter().map(|peer| {
            row([
                &peer.name,
                &or_dash(peer.address),
                &or_dash(peer.pod_cidr),
                &peer.state,
                &or_dash(peer.pool.as_ref()),
            ])
        });
        [row([&"NAME", &"ADDRESS", &"PODS", &"STATE", &"POOL"])].into_iter().chain(peers).collect()
    }
}
