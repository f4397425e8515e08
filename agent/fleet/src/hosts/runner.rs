//! Does one piece of work on each of several hosts.

use futures::{StreamExt, stream};
use model::Result;
use model::os::Arch;

use super::report::{HostReport, HostResult, HostsReport};
use crate::frontend::{Frontend, StatusLine};
use crate::ssh::{HostKeyPrompt, SshClient, Target};

/// A host on which root's privileges have been confirmed.
pub struct Host {
    pub ssh: SshClient,
    pub arch: Arch,
}

pub struct Runner<'a> {
    frontend: &'a dyn Frontend,
    host_keys: HostKeyPrompt<'a>,
}

impl<'a> Runner<'a> {
    pub fn new(frontend: &'a dyn Frontend) -> Self {
        Self { frontend, host_keys: HostKeyPrompt::new(frontend) }
    }

    /// Connects, and makes a report of whatever then happens.
    pub async fn on(
        &self,
        target: &Target,
        work: &impl AsyncFn(&Host, &dyn StatusLine) -> Result<HostReport>,
    ) -> HostReport {
        let status = self.frontend.status_line(&target.name);
        let attempt = async {
            status.set("connecting");
            let ssh = SshClient::new(target).await?;
            let arch = ssh.architecture(&self.host_keys).await?;
            work(&Host { ssh, arch }, &*status).await
        };
        let report = attempt.await.unwrap_or_else(HostReport::failed);
        status.set(&report.result.to_string());
        HostReport { host: target.name.clone(), ..report }
    }

    /// One host at a time, and none after a failure, except in a dry run.
    pub async fn in_turn(
        &self,
        targets: &[Target],
        is_dry_run: bool,
        work: &impl AsyncFn(&Host, &dyn StatusLine) -> Result<HostReport>,
    ) -> HostsReport {
        let mut hosts: Vec<HostReport> = Vec::new();
        for target in targets {
            let has_failed = hosts.iter().any(|earlier| earlier.result == HostResult::Failed);
            hosts.push(if has_failed && !is_dry_run {
                let skipped = HostReport::new(HostResult::Skipped, "an earlier host has failed");
                HostReport { host: target.name.clone(), ..skipped }
            } else {
                self.on(target, work).await
            });
        }
        HostsReport { hosts }
    }

    /// The reports come in the targets' order, although a slow host holds no other up.
    pub async fn on_all(
        &self,
        targets: &[Target],
        parallel: usize,
        work: &impl AsyncFn(&Host, &dyn StatusLine) -> Result<HostReport>,
    ) -> HostsReport {
        let numbered = targets.iter().enumerate();
        let numbered = numbered.map(async |(index, target)| (index, self.on(target, work).await));
        let mut done: Vec<_> = stream::iter(numbered).buffer_unordered(parallel).collect().await;
        done.sort_by_key(|(index, _)| *index);
        HostsReport { hosts: done.into_iter().map(|(_, report)| report).collect() }
    }
}
