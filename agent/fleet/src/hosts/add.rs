//! `add`: sends nodegraft to each host, and runs its `init`.

use std::num::NonZeroUsize;
use std::time::Duration;

use model::config::{Config, Overrides, Provider};
use model::{Problem, Result};
use tokio::sync::Mutex;

use super::arguments::{Arguments, CONFIG_FROM_STDIN, MirrorFlags};
use super::checks;
use super::report::{HostReport, HostResult, HostsReport, text};
use super::runner::{Host, Runner};
use crate::binaries::BinaryPaths;
use crate::frontend::{Frontend, StatusLine};
use crate::ssh::{Job, Target};

pub struct AddOptions<'a> {
    pub config: &'a Config,
    /// They reach the host as flags, so that it saves them as such.
    pub overrides: &'a Overrides,
    pub binaries: &'a BinaryPaths,
    pub parallel: NonZeroUsize,
    pub wait_timeout: Duration,
    pub dry_run: bool,
    pub no_wait: bool,
    pub allow_downgrade: bool,
    pub reset_flags: bool,
    pub keep_identity: bool,
    pub new_identity: bool,
    pub skips: &'a [String],
    pub mirror: MirrorFlags<'a>,
}

impl AddOptions<'_> {
    fn arguments(&self) -> Vec<String> {
        Arguments::new(&["init", CONFIG_FROM_STDIN])
            .duration("--wait-timeout", self.wait_timeout)
            .switch("--dry-run", self.dry_run)
            .switch("--no-wait", self.no_wait)
            .switch("--allow-downgrade", self.allow_downgrade)
            .switch("--reset-flags", self.reset_flags)
            .switch("--keep-identity", self.keep_identity)
            .switch("--new-identity", self.new_identity)
            .with(self.overrides.arguments())
            .skips(self.skips)
            .mirror(self.mirror)
            .finish()
    }
}

pub async fn add(
    targets: &[Target],
    options: &AddOptions<'_>,
    frontend: &dyn Frontend,
) -> Result<HostsReport> {
    check_names_differ(options.config, targets.len())?;
    let binaries = options.binaries.load()?;
    let arguments = options.arguments();
    let init = async |host: &Host, status: &dyn StatusLine| {
        let binary = Some(binaries.for_arch(host.arch)?);
        status.set("sending nodegraft, and joining");
        let job = Job { arguments: &arguments, config: Some(&options.config.text), binary };
        let output = job.run(&host.ssh, status).await?.output()?;
        Ok(HostReport::of_dry_run(&output).unwrap_or_else(|| {
            let result = HostResult::Reported(text(&output["status"]));
            let kubelet = format!("kubelet {}", text(&output["kubelet"]));
            HostReport::new(result, kubelet).with_output(&output, &output)
        }))
    };
    let canary = Canary::default();
    let needs_canary = !options.dry_run && targets.len() > 1;
    let join = async |host: &Host, status: &dyn StatusLine| {
        if needs_canary && checks::is_node(&host.ssh).await? {
            canary.guard(init(host, status)).await
        } else {
            init(host, status).await
        }
    };
    Ok(Runner::new(frontend).on_all(targets, options.parallel.get(), &join).await)
}

fn check_names_differ(config: &Config, host_count: usize) -> Result<()> {
    let name = match &config.provider {
        Provider::RolesAnywhere { settings, .. } => Some(&settings.node_name),
        Provider::Token(bootstrap) => bootstrap.node_name.as_ref(),
        Provider::Ssm(_) => None,
    };
    match name {
        Some(name) if host_count > 1 => Err(Problem::new(
            format!("cannot join {host_count} machines with this configuration"),
            format!("each would be the node {name}, and two machines must not share a name"),
            "Run `add` once for each, with its own nodeName, or use an SSM activation.",
        )),
        _ => Ok(()),
    }
}

/// The first host that is a node already takes the change alone. The other nodes wait for it.
#[derive(Default)]
struct Canary(Mutex<CanaryState>);

#[derive(Clone, Copy, Default)]
enum CanaryState {
    #[default]
    Untried,
    Succeeded,
    Failed,
}

impl Canary {
    async fn guard(&self, change: impl Future<Output = Result<HostReport>>) -> Result<HostReport> {
        let mut state = self.0.lock().await;
        match *state {
            CanaryState::Untried => {
                let result = change.await;
                *state = if result.is_ok() { CanaryState::Succeeded } else { CanaryState::Failed };
                result
            }
            CanaryState::Succeeded => {
                drop(state);
                change.await
            }
            CanaryState::Failed => {
                Ok(HostReport::new(HostResult::Skipped, "another node has failed with this change"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// The results of three changes of ten seconds each, and how many seconds they take together.
    async fn change_three(first_fails: bool) -> (Vec<HostResult>, u64) {
        let canary = Canary::default();
        let began = Instant::now();
        let change = async |fails: bool| {
            sleep(Duration::from_secs(10)).await;
            if fails {
                return Err(Problem::new("kubelet does not start", "", ""));
            }
            Ok(HostReport::new(HostResult::Unchanged, ""))
        };
        let all = join_all([first_fails, false, false].map(|fails| canary.guard(change(fails))));
        let reports = all.await.into_iter().map(|result| result.unwrap_or_else(HostReport::failed));
        (reports.map(|report| report.result).collect(), began.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn the_other_nodes_follow_the_canary_side_by_side_or_not_at_all() {
        use HostResult::{Failed, Skipped, Unchanged};
        assert_eq!(change_three(false).await, (vec![Unchanged; 3], 20));
        assert_eq!(change_three(true).await, (vec![Failed, Skipped, Skipped], 10));
    }
}
