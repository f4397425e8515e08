//! `add`, `remove --host` and `upgrade --host`.

use std::path::PathBuf;

use fleet::access::ClusterChoice;
use fleet::hosts::{
    self, AddOptions, AgentOptions, HostsReport, MirrorFlags, RemoveOptions, UpgradeOptions,
};
use model::config::{self, Overrides};
use model::{VersionRequest, skips};

use super::joining::Joining;
use crate::cli::{Add, Mirror, Ssh, Uninstall, Upgrade};
use crate::console::{self, Console};
use crate::failure::Failure;
use crate::output::{self, Format, Report, or_dash, row};

fn mirror_flags(mirror: &Mirror) -> MirrorFlags<'_> {
    MirrorFlags { manifest: mirror.manifest.as_deref(), private_mode: mirror.private_mode }
}

pub async fn add(Add { ssh, join, binaries, parallel, init }: Add) -> Result<(), Failure> {
    let targets = ssh.targets()?;
    let mut skips = init.skip.names;
    skips.extend(init.kubeadm.check(init.node.token.as_deref())?.map(|skip| skip.name().into()));
    let overrides = init.node.overrides();
    let Joining { config, issuer } =
        Joining::load(&join, &init.source, &overrides, config::read_to_send).await?;
    let options = AddOptions {
        config: &config,
        issuer: issuer.as_ref(),
        has_settings: init.source.config_source.is_some(),
        overrides: &overrides,
        binaries: &super::binaries(binaries),
        parallel,
        wait_timeout: init.wait_timeout,
        dry_run: init.dry_run,
        no_wait: init.no_wait,
        allow_downgrade: init.allow_downgrade,
        reset_flags: init.reset_flags,
        keep_identity: init.keep_identity,
        new_identity: init.new_identity,
        skips: &skips,
        mirror: mirror_flags(&init.mirror),
    };
    finish(&hosts::add(&targets, &options, &Console).await?, init.output_format)
}

pub async fn remove(
    ssh: &Ssh,
    cluster: &ClusterChoice,
    binaries: Vec<PathBuf>,
    arguments: Uninstall,
) -> Result<(), Failure> {
    let options = RemoveOptions {
        binaries: &super::binaries(binaries),
        cluster,
        proxy: &crate::platform::proxy(),
        drain: arguments.drain,
        may_delete: arguments.deletions.allowed(),
        timeout: arguments.timeout,
        force: arguments.force,
        dry_run: arguments.dry_run,
        skips: &arguments.skip.names,
    };
    finish(
        &hosts::remove(&ssh.targets()?, &options, &Console).await?,
        arguments.printing.output_format,
    )
}

pub async fn upgrade(arguments: Upgrade) -> Result<(), Failure> {
    if let Some(source) = &arguments.agent {
        let sha256 = arguments.sha256.as_deref().map(super::sha256).transpose()?;
        let options = AgentOptions { source, sha256, wait_timeout: arguments.wait_timeout };
        let report = hosts::upgrade_agent(&arguments.ssh.targets()?, options, &Console).await?;
        return finish(&report, arguments.printing.output_format);
    }
    let version = arguments.version.as_deref().unwrap_or_default();
    version.parse::<VersionRequest>()?;
    let config = match arguments.source.config_source {
        Some(_) => {
            Some(super::config::load_to_send(&arguments.source, &Overrides::default()).await?)
        }
        None => None,
    };
    let options = UpgradeOptions {
        version,
        config: config.as_ref().map(|config| &config.text),
        drains: !arguments.skip.has(skips::PODS),
        may_delete: arguments.deletions.allowed(),
        timeout: arguments.timeout,
        wait_timeout: arguments.wait_timeout,
        allow_downgrade: arguments.allow_downgrade,
        dry_run: arguments.dry_run,
        skips: &arguments.skip.names,
        mirror: mirror_flags(&arguments.mirror),
    };
    let report = hosts::upgrade(&arguments.ssh.targets()?, &options, &Console).await;
    finish(&report, arguments.printing.output_format)
}

fn finish(report: &HostsReport, format: Format) -> Result<(), Failure> {
    console::finish();
    let mut verdict = Ok(());
    for host in &report.hosts {
        if let Some(problem) = &host.error {
            tracing::error!("{}: {problem}", host.host);
            verdict = Err(Failure::Reported);
        }
    }
    output::report(report, format)?;
    verdict
}

impl Report for HostsReport {
    fn rows(&self) -> Vec<Vec<String>> {
        let hosts = self.hosts.iter().map(|host| {
            row([&host.host, &or_dash(host.name.as_ref()), &host.result, &host.message])
        });
        [row([&"HOST", &"NODE", &"RESULT", &"MESSAGE"])].into_iter().chain(hosts).collect()
    }
}
