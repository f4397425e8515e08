//! `upgrade --host`: runs each host's `upgrade`.

use std::time::Duration;

use model::Secret;
use model::drain::Deletions;
use serde_json::Value;

use super::arguments::{Arguments, CONFIG_FROM_STDIN, MirrorFlags};
use super::checks;
use super::report::{HostReport, HostResult, HostsReport, text};
use super::runner::{Host, Runner};
use crate::frontend::{Frontend, StatusLine};
use crate::ssh::{Job, Target};

pub struct UpgradeOptions<'a> {
    pub version: &'a str,
    /// The text of a new configuration.
    pub config: Option<&'a Secret>,
    /// False if `skips` leaves the drain out.
    pub drains: bool,
    pub may_delete: Deletions,
    pub timeout: Duration,
    pub wait_timeout: Duration,
    pub allow_downgrade: bool,
    pub dry_run: bool,
    pub skips: &'a [String],
    pub mirror: MirrorFlags<'a>,
}

/// One host at a time, and none after a failure.
pub async fn upgrade(
    targets: &[Target],
    options: &UpgradeOptions<'_>,
    frontend: &dyn Frontend,
) -> HostsReport {
    let arguments = Arguments::new(&["upgrade", options.version])
        .duration("--timeout", options.timeout)
        .duration("--wait-timeout", options.wait_timeout)
        .switch("--allow-downgrade", options.allow_downgrade)
        .switch("--dry-run", options.dry_run)
        .switch(CONFIG_FROM_STDIN, options.config.is_some())
        .skips(options.skips)
        .mirror(options.mirror)
        .deletions(options.may_delete)
        .finish();
    let job = Job { arguments: &arguments, config: options.config, binary: None, attachment: None };
    let upgrade_host = async |host: &Host, status: &dyn StatusLine| {
        if options.drains {
            checks::drains_safely(&host.ssh).await?;
        }
        status.set("upgrading");
        Ok(report_of(&job.run(&host.ssh, status).await?.output()?))
    };
    Runner::new(frontend).in_turn(targets, options.dry_run, &upgrade_host).await
}

pub(super) fn report_of(output: &Value) -> HostReport {
    let node = &output["nodes"][0];
    let report = if node["result"] == "planned" {
        HostReport::new(HostResult::Planned, text(&node["message"]))
    } else {
        let versions = format!("{} to {}", text(&node["from"]), text(&node["to"]));
        HostReport::new(HostResult::Reported(text(&node["result"])), versions)
    };
    report.with_output(output, node)
}
