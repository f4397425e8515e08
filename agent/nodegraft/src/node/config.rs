//! Loads this machine's configuration.

use engine::state::{StateDir, saved_config};
use model::config::{self, Config, Overrides};

use crate::cli::ConfigSource;
use crate::commands::config::{accept, fetch_or_bare};
use crate::failure::Failure;

/// With the flags of its earlier commands unless they are to be `reset`.
pub async fn load(
    source: &ConfigSource,
    flags: &Overrides,
    reset: bool,
) -> Result<Config, Failure> {
    let (source, bytes) = fetch_or_bare(source, flags).await?;
    let state = StateDir::system();
    let own =
        accept(source, config::read_with_flags(&bytes, &state.earlier_settings(), flags, reset))?;
    let config = saved_config::with_group(own, state.group_settings().as_ref())?;
    if let Some(settings) = &config.group {
        tracing::info!("keeping the settings of the NodeGroup {}", settings.group);
    }
    let given = flags.arguments();
    let mut kept = config.flags.as_ref().map(Overrides::arguments).unwrap_or_default();
    kept.retain(|flag| !given.contains(flag));
    if flags.proxy.is_none() && config.flags.as_ref().is_some_and(|all| all.proxy.is_some()) {
        kept.push("(and the proxy variables)".into());
    }
    if !kept.is_empty() {
        // A manifest's URL may be signed.
        let shown: Vec<_> = kept.iter().filter_map(|flag| flag.split('?').next()).collect();
        tracing::info!("keeping the earlier flags {}", shown.join(" "));
    }
    Ok(config)
}
