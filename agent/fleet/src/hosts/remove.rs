//! `remove --host`: runs each host's `uninstall`.

use std::time::Duration;

use model::drain::Deletions;
use serde_json::Value;

use super::arguments::Arguments;
use super::checks;
use super::report::{HostReport, HostResult, HostsReport, text};
use super::runner::{Host, Runner};
use crate::binaries::BinaryPaths;
use crate::frontend::{Frontend, StatusLine};
use crate::ssh::{Job, JobResult, Target};

const PARALLEL: usize = 16;

pub struct RemoveOptions<'a> {
    /// Only for a host whose join failed before it had nodegraft.
    pub binaries: &'a BinaryPaths,
    pub drain: bool,
    pub may_delete: Deletions,
    pub timeout: Duration,
    pub force: bool,
    pub dry_run: bool,
    pub skips: &'a [String],
}

pub async fn remove(
    targets: &[Target],
    options: &RemoveOptions<'_>,
    frontend: &dyn Frontend,
) -> HostsReport {
    let arguments = Arguments::new(&["uninstall"])
        .duration("--timeout", options.timeout)
        .switch("--drain", options.drain)
        .switch("--force", options.force)
        .switch("--dry-run", options.dry_run)
        .skips(options.skips)
        .deletions(options.may_delete)
        .finish();
    let uninstall = async |host: &Host, status: &dyn StatusLine| {
        if options.drain {
            checks::drains_safely(&host.ssh).await?;
        }
        status.set("uninstalling");
        let job = Job { arguments: &arguments, config: None, binary: None };
        let output = match job.run(&host.ssh, status).await? {
            JobResult::Done(output) => output,
            JobResult::NotInstalled => {
                return Ok(HostReport::new(HostResult::Unchanged, "it has no nodegraft"));
            }
            JobResult::OnlyIdentity => {
                let binaries = options.binaries.load()?;
                let job = Job { binary: Some(binaries.for_arch(host.arch)?), ..job };
                job.run(&host.ssh, status).await?.output()?
            }
        };
        Ok(HostReport::of_dry_run(&output).unwrap_or_else(|| report_of(&output)))
    };
    Runner::new(frontend).on_all(targets, PARALLEL, &uninstall).await
}

fn report_of(output: &Value) -> HostReport {
    let result =
        if output["removed"] == true { HostResult::Removed } else { HostResult::Unchanged };
    let message = match text(&output["name"]).as_str() {
        "" => String::new(),
        name => format!("to finish, run `kubectl delete node {name}`"),
    };
    HostReport::new(result, message).with_output(output, output)
}
