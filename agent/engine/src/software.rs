//! The steps that settle which Kubernetes release and which containerd a machine gets.

use std::path::Path;

use host::net::Http;
use model::bundle::Index;
use model::config::Artifacts;
use model::facts::Facts;
use model::os::Arch;
use model::release::{Manifest, Release, upstream_marker};
use model::runtime::{self, Leeway, Offers, Provision, Runtime, Source};
use model::{Minor, Problem, Result, Version, VersionRequest, partition, paths};

use crate::bundle;
use crate::machine::Machine;

const MAX_MANIFEST: usize = 16 << 20;

/// `url` may also be an absolute path.
pub async fn manifest(http: &Http, url: &str) -> Result<Manifest> {
    let text = match url.starts_with('/') {
        true => host::files::read_at_most(Path::new(url), MAX_MANIFEST),
        false => http.fetch(|| http.get(url), MAX_MANIFEST).await.map(Vec::from),
    };
    let text =
        text.map_err(|problem| problem.during("cannot get the list of Kubernetes releases"))?;
    let shown = url.split('?').next().unwrap_or_default().to_owned();
    host::blocking(move || Manifest::parse(&text, &shown)).await
}

async fn upstream_version(http: &Http, request: VersionRequest) -> Result<Version> {
    let line = match request {
        VersionRequest::Exact(version) => return Ok(version),
        VersionRequest::Latest(line) => line,
    };
    let (what, url) =
        (format!("cannot find a release of Kubernetes {line}"), upstream_marker(line));
    let text = http.fetch(|| http.get(&url), 1 << 10).await.map_err(|one| one.during(&what))?;
    let version = Version::find(&String::from_utf8_lossy(&text)).filter(|one| one.minor() == line);
    version.ok_or_else(|| {
        Problem::new(what, format!("{url} names none"), "Check any proxy on the way.")
    })
}

/// Where releases are to be had.
pub enum ArtifactSource {
    Manifest(String),
    Upstream,
    Bundle(Box<Index>),
}

impl ArtifactSource {
    /// A bundle is emptied into the cache, so this comes before any download.
    pub async fn open(
        machine: &Machine,
        artifacts: &Artifacts,
        region: &str,
        dry_run: bool,
    ) -> Result<Self> {
        Ok(match artifacts {
            Artifacts::Published => Self::Manifest(partition::manifest_url(region).into()),
            Artifacts::Upstream => Self::Upstream,
            Artifacts::Manifest(url) => Self::Manifest(url.clone()),
            Artifacts::Bundle(path) => {
                Self::Bundle(bundle::open(machine, path, dry_run).await?.into())
            }
        })
    }

    pub fn bundle(&self) -> Option<&Index> {
        match self {
            Self::Manifest(_) | Self::Upstream => None,
            Self::Bundle(index) => Some(index),
        }
    }

    pub fn containerd(&self) -> Option<Provision> {
        self.bundle().map(|index| index.containerd.clone())
    }

    pub async fn manifest(&self, http: &Http) -> Option<Result<Manifest>> {
        let Self::Manifest(url) = self else { return None };
        Some(manifest(http, url).await)
    }

    pub async fn release(
        &self,
        http: &Http,
        request: VersionRequest,
        arch: Arch,
    ) -> Result<Release> {
        match self {
            Self::Manifest(url) => manifest(http, url).await?.release(request, arch),
            Self::Upstream => Ok(Release::upstream(upstream_version(http, request).await?, arch)),
            Self::Bundle(index) => index.release(request),
        }
    }
}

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
    /// Unless this is a `dry_run`, it refreshes the package lists and starts likely downloads.
    pub async fn prepare(
        machine: &Machine,
        facts: &Facts,
        source: Option<Source>,
        bundled: Option<Provision>,
        dry_run: bool,
    ) -> Result<Self> {
        if let Some(pinned) =
            machine.book.read(|ledger| runtime::pinned(ledger, source, facts).cloned())
        {
            if let Some(source) = source.filter(|&source| source != pinned.source()) {
                let (kept, named) = (pinned.source().name(), source.name());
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
            offers.docker_key = Some(signing_key(machine, &url).await?);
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
    pub leeway: Leeway,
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

/// From the cache, once it has been fetched.
pub async fn kept_key(machine: &Machine, url: &str) -> Result<String> {
    let kept = machine.cache.find_named(url).and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(key) = kept {
        return Ok(key);
    }
    let key = signing_key(machine, url).await?;
    machine.cache.keep_named(url, key.as_bytes()).map(|_| key)
}

async fn signing_key(machine: &Machine, url: &str) -> Result<String> {
    const WHAT: &str = "cannot get the key of a package repository";
    let http = &machine.http;
    let key =
        http.fetch(|| http.get(url), 1 << 16).await.map_err(|problem| problem.during(WHAT))?;
    let key =
        String::from_utf8(key.into()).ok().filter(|key| key.contains("BEGIN PGP PUBLIC KEY BLOCK"));
    key.ok_or_else(|| {
        Problem::new(WHAT, format!("{url} is not a PGP key"), "Check any proxy on the way.")
    })
}
