//! `remove --host`: runs each host's `uninstall`, and deletes its Node.

use std::time::Duration;

use model::Result;
use model::drain::Deletions;
use net::ProxyConfig;

use super::arguments::Arguments;
use super::checks;
use super::membership::Membership;
use super::node_deletion::NodeDeletion;
use super::report::{HostReport, HostResult, HostsReport, text};
use super::runner::{Host, Runner};
use crate::access::ClusterChoice;
use crate::binaries::BinaryPaths;
use crate::frontend::{Frontend, StatusLine};
use crate::ssh::{Job, JobResult, Target};

const PARALLEL: usize = 16;

pub struct RemoveOptions<'a> {
    /// Only for a host whose join failed before it had nodegraft.
    pub binaries: &'a BinaryPaths,
    pub cluster: &'a ClusterChoice,
    pub proxy: &'a ProxyConfig,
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
) -> Result<HostsReport> {
    let deletion = NodeDeletion::open(options.cluster, options.proxy).await?;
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
        // The uninstall takes away all that tells which cluster this was.
        let membership = Membership::of(&host.ssh).await?;
        status.set("uninstalling");
        let job = Job { arguments: &arguments, config: None, binary: None, attachment: None };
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
        if let Some(planned) = HostReport::of_dry_run(&output) {
            return Ok(planned);
        }
        let message = match text(&output["name"]).as_str() {
            "" => String::new(),
            name => {
                status.set("deleting its Node");
                deletion.delete(name, &membership).await
            }
        };
        let result =
            if output["removed"] == true { HostResult::Removed } else { HostResult::Unchanged };
        Ok(HostReport::new(result, message).with_output(&output, &output))
    };
    Ok(Runner::new(frontend).on_all(targets, PARALLEL, &uninstall).await)
}
