//! The steps that settle which Kubernetes release and which containerd a machine gets.

use model::facts::Facts;
use model::release::Manifest;
use model::runtime::{self, Offers, Runtime, Source};
use model::{Minor, Problem, Result, partition};

use crate::machine::Machine;

pub async fn manifest(machine: &Machine, region: &str) -> Result<Manifest> {
    let (http, url) = (&machine.http, partition::manifest_url(region));
    let text = http.fetch(|| http.get(url), 16 << 20).await;
    let text =
        text.map_err(|problem| problem.during("cannot get the list of Kubernetes releases"))?;
    host::blocking(move || Manifest::parse(&text, url)).await
}

/// The choice of containerd, as far as it can go without the Kubernetes version.
pub enum RuntimeChoice {
    Pinned(Runtime),
    Open(Option<Source>, Offers),
}

impl RuntimeChoice {
    /// Unless this is a `dry_run`, it refreshes the package lists and starts likely downloads.
    pub async fn prepare(
        machine: &Machine,
        facts: &Facts,
        source: Option<Source>,
        dry_run: bool,
    ) -> Result<Self> {
        if let Some(pinned) =
            machine.book.read(|ledger| runtime::pinned(ledger, source, facts).cloned())
        {
            if let Some(source) = source.filter(|&source| source != pinned.source()) {
                let (kept, named) = (pinned.source().name(), source.name());
                tracing::warn!(
                    "keeping containerd from the source \"{kept}\"; \"{named}\" counts only at a first install"
                );
            }
            return Ok(Self::Pinned(pinned));
        }
        let mut offers = Offers::default();
        for download in runtime::likely_downloads(source, facts).iter().filter(|_| !dry_run) {
            drop(machine.downloads.fetch(download, None));
        }
        if runtime::asks_distro(source, facts) {
            offers.distro = match dry_run {
                true => machine.packages.peek_offer("containerd").await,
                false => machine.packages.offer("containerd").await?,
            };
        }
        if let Some(url) = runtime::docker_key_url(source, facts) {
            offers.docker_key = Some(docker_key(machine, &url).await?);
        }
        Ok(Self::Open(source, offers))
    }

    pub fn settle(self, facts: &Facts, kubernetes: Minor) -> Runtime {
        let runtime = match self {
            Self::Pinned(runtime) => runtime,
            Self::Open(source, offers) => runtime::choose(source, facts, kubernetes, &offers),
        };
        if let Some(version) =
            runtime.version(facts).filter(|&version| !runtime::suits(version, kubernetes))
        {
            tracing::warn!(
                "containerd {version} is older than its makers recommend for Kubernetes {kubernetes}"
            );
        }
        runtime
    }
}

async fn docker_key(machine: &Machine, url: &str) -> Result<String> {
    const WHAT: &str = "cannot get the key of Docker's repository";
    let http = &machine.http;
    let key =
        http.fetch(|| http.get(url), 1 << 16).await.map_err(|problem| problem.during(WHAT))?;
    let key =
        String::from_utf8(key.into()).ok().filter(|key| key.contains("BEGIN PGP PUBLIC KEY BLOCK"));
    key.ok_or_else(|| {
        Problem::new(WHAT, format!("{url} is not a PGP key"), "Check any proxy on the way.")
    })
}
