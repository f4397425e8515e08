//! Finds the configuration that `add` or `cloud-init` gives to other machines.

use std::path::Path;

use fleet::issuer::Issuer;
use model::config::{Config, Overrides, ParsedConfig};
use model::{VersionRequest, paths};

use super::config::{BARE, accept, fetch, fetch_or_bare};
use crate::cli::{ConfigSource, JoinFlags};
use crate::failure::Failure;

pub struct Joining {
    pub config: Config,
    /// `None` if the configuration has its own credential.
    pub issuer: Option<Issuer>,
}

impl Joining {
    /// `read` applies the flags.
    pub async fn load(
        join: &JoinFlags,
        source: &ConfigSource,
        flags: &Overrides,
        read: fn(&[u8], &Overrides) -> ParsedConfig,
    ) -> Result<Self, Failure> {
        let version =
            join.kubernetes_version.as_deref().map(str::parse::<VersionRequest>).transpose()?;
        let choice = join.cluster.choice();
        let has_config = source.config_source.is_some()
            || flags.join.token.is_some()
            || Path::new(paths::CONFIG).exists();
        let (name, bytes, issuer) = if has_config && !choice.is_named() {
            let (name, bytes) = fetch_or_bare(source, flags).await?;
            (name, bytes, None)
        } else {
            let (name, settings) = match source.config_source {
                Some(_) => fetch(source).await?,
                None => ("the command line".into(), BARE.into()),
            };
            let issuer = Issuer::open(&choice, &crate::platform::proxy()).await?;
            let whole = accept(name.clone(), issuer.target.complete(&settings))?;
            (name, whole.text.expose().into(), Some(issuer))
        };
        let mut parsed = read(&bytes, flags);
        if issuer.is_some() {
            // They have been given, with the lines of the user's own text.
            parsed.warnings.clear();
        }
        let mut config = accept(name, parsed)?;
        if let Some(version) = version {
            config = config.with_kubernetes_version(version);
        }
        issuer.iter().try_for_each(|issuer| issuer.check_version(&config))?;
        Ok(Self { config, issuer })
    }
}
