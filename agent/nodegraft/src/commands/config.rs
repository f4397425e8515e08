//! Loads a configuration, and `config check`.

use std::path::Path;

use model::config::{self, Config, Overrides, ParsedConfig, Provider};
use model::diagnostic::{self, Diagnostic};
use model::node_class::NodeNetwork;
use model::{Problem, paths};

use crate::cli::ConfigSource;
use crate::failure::Failure;
use crate::output;

pub const BARE: &str = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\n";

/// The source's name for messages, and its bytes.
pub async fn fetch(source: &ConfigSource) -> Result<(String, Vec<u8>), Failure> {
    let source = match &source.config_source {
        Some(source) => source,
        None if Path::new(paths::CONFIG).exists() => paths::CONFIG,
        None => {
            let cause = format!("none was named, and {} does not exist", paths::CONFIG);
            return Err(Problem::new(
                "there is no configuration",
                cause,
                "Name one with -c SOURCE.",
            )
            .into());
        }
    };
    let bytes = artifacts::source::read(source).await?;
    Ok((if source == "-" { "standard input" } else { source }.to_owned(), bytes))
}

pub fn accept(source: String, mut parsed: ParsedConfig) -> Result<Config, Failure> {
    diagnostic::lines(&parsed.warnings).iter().for_each(|warning| tracing::warn!("{warning}"));
    parsed.errors.sort_by_key(|mistake| mistake.line);
    match parsed.config {
        Some(config) if parsed.errors.is_empty() => Ok(config),
        _ => Err(Failure::InvalidConfig { source, diagnostics: parsed.errors }),
    }
}

/// What a first join would refuse, whichever pod network the hub has.
pub fn check_class(config: &Config) -> model::Result<()> {
    let network = if config.hubs.is_empty() { NodeNetwork::Routed } else { NodeNetwork::Builtin };
    config.class_fields.check_honoured(network)
}

/// A `kubeadm join` line needs no file.
pub async fn fetch_or_bare(
    source: &ConfigSource,
    flags: &Overrides,
) -> Result<(String, Vec<u8>), Failure> {
    let is_all = flags.join.endpoint.is_some() && source.config_source.is_none();
    if is_all && !Path::new(paths::CONFIG).exists() {
        return Ok(("the command line".into(), BARE.into()));
    }
    fetch(source).await
}

/// For another machine, which gets the flags as flags.
pub async fn load_to_send(source: &ConfigSource, flags: &Overrides) -> Result<Config, Failure> {
    let (source, bytes) = fetch_or_bare(source, flags).await?;
    accept(source, config::read_to_send(&bytes, flags))
}

/// Also checks the certificate and key. That they are missing is only a warning, because the file
/// may be meant for another machine.
pub async fn check(source: &ConfigSource) -> Result<(), Failure> {
    let (source, bytes) = fetch(source).await?;
    if config::is_hub_config(&bytes) {
        config::read_hub(&bytes)
            .map_err(|diagnostics| Failure::InvalidConfig { source, diagnostics })?;
        return Ok(output::line("The hub's configuration is valid.")?);
    }
    let flags = if source == paths::CONFIG { crate::platform::saved_flags() } else { None };
    let mut parsed = config::read_saved(&bytes, flags.as_ref());
    if let Some(Provider::RolesAnywhere { settings, .. }) = &parsed.provider
        && let Some(issue) = aws::certificate_files::inspect(settings)
    {
        let field = format!("spec.hybrid.iamRolesAnywhere.{}", issue.key);
        let Problem { what, cause, fix, .. } = issue.problem;
        let line = parsed.lines.get(&field).copied().unwrap_or(1);
        let list = if issue.fatal { &mut parsed.errors } else { &mut parsed.warnings };
        list.push(Diagnostic { line, field, cause: format!("{what}: {cause}"), fix });
    }
    let is_saved = source == paths::CONFIG;
    let config = accept(source, parsed)?;
    // A node that release 0.1 has joined goes on without such fields, and `status` says so.
    if !is_saved {
        check_class(&config)?;
    }
    Ok(output::line("The configuration is valid.")?)
}

pub fn print_schema(of_hub: bool) -> Result<(), Failure> {
    let schema = if of_hub { config::hub_schema() } else { config::node_schema() };
    Ok(output::line(&format!("{schema:#}"))?)
}
