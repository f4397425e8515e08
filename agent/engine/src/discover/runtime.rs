//! Which containerd a machine gets.

use model::facts::Facts;
use model::runtime::{self, Offers, Provision, Runtime, Source, UpgradeLimit};
use model::{Minor, Result, paths};

use super::discovered::Mode;
use crate::resources::{HostContext, signing_key};

/// The choice of containerd, as far as it can go without the Kubernetes version.
pub enum RuntimeChoice {
    Pinned(Runtime),
    Open {
        source: Option<Source>,
        offers: Offers,
        /// Who else runs on the machine's containerd or runc. Asked only if no source is named.
        other_users: Vec<String>,
    },
}

impl RuntimeChoice {
    /// Unless this is a dry run, it refreshes the package lists and starts likely downloads.
    pub async fn prepare(
        context: &HostContext,
        facts: &Facts,
        source: Option<Source>,
        bundled: Option<Provision>,
        mode: Mode,
    ) -> Result<Self> {
        if let Some(pinned) = context
            .ledger
            .read(|ledger| model::ownership::pinned_runtime(ledger, source, facts).cloned())
        {
            if let Some(source) = source.filter(|&source| source != pinned.source()) {
                let kept = pinned.source().name();
                let named = source.name();
                tracing::warn!(
                    "keeping containerd from the source \"{kept}\"; \"{named}\" counts at a first install, or when an upgrade has to replace it"
                );
            }
            // The owner may have moved containerd's data between `install` and the join.
            if facts.containerd_config_is_owners {
                return Ok(Self::Pinned(pinned.with_storage_of(facts)));
            }
            return Ok(Self::Pinned(pinned));
        }
        let other_users = if source.is_none() { other_users(facts).await } else { Vec::new() };
        let mut offers = Offers { bundled, ..Offers::default() };
        if offers.bundled.is_some() && matches!(source, None | Some(Source::Upstream)) {
            return Ok(Self::Open { source, offers, other_users });
        }
        if mode == Mode::Real {
            for download in &runtime::likely_downloads(source, facts) {
                drop(context.downloads.fetch(download, None));
            }
        }
        if runtime::asks_distro(source, facts) {
            offers.distro = match mode {
                Mode::DryRun => context.packages.peek_offer("containerd").await,
                Mode::Real => context.packages.offer("containerd").await?,
            };
        }
        if let Some(url) = runtime::docker_key_url(source, facts) {
            offers.docker_key = Some(signing_key::fetch(context, &url).await?);
        }
        Ok(Self::Open { source, offers, other_users })
    }

    pub fn settle(self, facts: &Facts, kubernetes: Minor) -> Result<Runtime> {
        let runtime = match self {
            Self::Pinned(runtime) => runtime,
            Self::Open { source, offers, other_users } => {
                let runtime = runtime::choose(source, facts, kubernetes, &offers);
                if runtime.source() == Source::Upstream {
                    runtime::check_not_shared(&other_users, facts, kubernetes)?;
                }
                runtime
            }
        };
        if let Some(version) =
            runtime.version(facts).filter(|&version| !runtime::suits(version, kubernetes))
        {
            tracing::warn!(
                "containerd {version} is older than its makers recommend for Kubernetes {kubernetes}"
            );
        }
        if let Some(version) = runtime.version(facts)
            && runtime::breaks_unix_sockets(version, facts)
        {
            tracing::warn!(
                "on this kernel, the AppArmor profile of containerd {version} denies pods their Unix sockets"
            );
        }
        Ok(runtime)
    }
}

async fn other_users(facts: &Facts) -> Vec<String> {
    let [root, ..] = runtime::storage(facts);
    host::images::other_users(root.as_deref().unwrap_or(paths::CONTAINERD_ROOT)).await
}

/// The containerd of a node that an upgrade moves to `kubernetes`.
pub struct RuntimeUpgrade<'a> {
    pub from: &'a Runtime,
    pub kubernetes: Minor,
    /// As the configuration names it now.
    pub source: Option<Source>,
    pub bundled: Option<Provision>,
    pub leeway: UpgradeLimit,
}

impl RuntimeUpgrade<'_> {
    pub async fn settle(self, facts: &Facts) -> Result<Runtime> {
        let Self { from, kubernetes, source, bundled, leeway } = self;
        let mut to =
            runtime::upgraded(from, facts, kubernetes, bundled.unwrap_or(runtime::UPSTREAM));
        if !leeway.allows(from.version(facts), to.version(facts)) {
            to = from.clone();
        }
        if to.source() != from.source() {
            match source {
                None => runtime::check_not_shared(&other_users(facts).await, facts, kubernetes)?,
                Some(Source::Upstream) => {}
                Some(_) => to = from.clone(),
            }
        }
        RuntimeChoice::Pinned(to).settle(facts, kubernetes)
    }
}
