//! What observing and applying have to work with.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use artifacts::cache::Cache;
use artifacts::download::{Downloads, Fetching, Progress};
use host::packages::Packages;
use model::ledger::{Entry, Prior};
use model::os::Arch;
use model::release::Download;
use model::resource::{Id, Resource};
use model::{Problem, Result, paths};
use net::{Http, ProxyConfig};
use tokio::sync::OnceCell;

use crate::state::{ClusterAccess, LedgerStore};

#[derive(Clone)]
pub struct HostOptions {
    /// How long to wait for other software that is using the package manager.
    pub package_lock_timeout: Duration,
    pub progress: Progress,
    /// This process belongs to `nodegraft.service`, and would not outlive a restart of that.
    pub in_daemon: bool,
}

/// Clones share the ledger and the downloads.
#[derive(Clone)]
pub struct HostContext {
    pub arch: Arch,
    pub ledger: Arc<LedgerStore>,
    pub in_daemon: bool,
    options: HostOptions,
    pub http: Http,
    /// For calls to this machine.
    pub local: Http,
    pub cache: Cache,
    pub downloads: Arc<Downloads>,
    pub packages: Arc<Packages>,
    pub access: Option<ClusterAccess>,
    pub pause_archive: Arc<OnceCell<Result<PathBuf>>>,
}

impl HostContext {
    pub fn open(
        ledger: Arc<LedgerStore>,
        options: &HostOptions,
        proxy: &ProxyConfig,
    ) -> Result<Self> {
        let (os, arch) = host::detect::platform()?;
        let cache = Cache::new(paths::CACHE);
        let http = Http::public(proxy)?;
        Ok(Self {
            arch,
            ledger,
            in_daemon: options.in_daemon,
            options: options.clone(),
            downloads: Downloads::new(
                http.clone(),
                cache.clone(),
                noting_progress(options.progress.clone()),
            )
            .into(),
            packages: Packages::new(os.package_manager(), options.package_lock_timeout, proxy)
                .into(),
            access: None,
            pause_archive: Arc::default(),
            local: Http::local()?,
            cache,
            http,
        })
    }

    pub fn proxy(&self) -> &ProxyConfig {
        self.http.proxy()
    }

    /// The same machine behind another proxy. It shares no download with this context.
    pub fn with_proxy(&self, proxy: &ProxyConfig) -> Result<Self> {
        let context = Self::open(self.ledger.clone(), &self.options, proxy)?;
        Ok(Self { access: self.access.clone(), ..context })
    }

    #[must_use]
    pub fn with_access(&self, access: ClusterAccess) -> Self {
        Self { access: Some(access), ..self.clone() }
    }

    /// What was installed from a URL once must come back with the same digest.
    pub fn fetch(&self, id: &Id, download: &Download) -> Fetching {
        self.ledger
            .read(|ledger| self.downloads.fetch(download, ledger.known_digest(id, &download.url)))
    }

    pub(super) fn entry(&self, id: &Id) -> Option<Entry> {
        self.ledger.read(|ledger| ledger.entries.get(id).cloned())
    }

    /// Returns once the intent to change the resource is on the disk.
    pub(super) async fn claim(&self, resource: &Resource, prior: Prior) -> Result<()> {
        let entry = Entry::for_resource(resource, prior);
        self.ledger.update(|ledger| ledger.claim(resource.id(), entry)).await
    }

    pub fn access(&self) -> Result<&ClusterAccess> {
        self.access.as_ref().ok_or_else(|| {
            Problem::new(
                "cannot reach the cluster",
                "the node has no identity yet",
                "Run `nodegraft init`.",
            )
        })
    }
}

/// A download that receives data shows that this process is not stuck.
fn noting_progress(show: Progress) -> Progress {
    Arc::new(move |name: &str, done, total| {
        host::progress::note();
        show(name, done, total);
    })
}
