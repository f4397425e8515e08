//! What observing and applying have to work with.

use std::path::PathBuf;

use host::cache::Cache;
use host::download::{Downloads, Fetching};
use host::net::Http;
use host::packages::Packages;
use model::os::Arch;
use model::release::Download;
use model::resource::Id;
use model::{Problem, Result, paths};
use tokio::sync::OnceCell;

use crate::admission::ClusterAccess;
use crate::book::Book;
use crate::session::Options;

pub struct Machine {
    pub arch: Arch,
    pub book: Book,
    pub in_service: bool,
    pub http: Http,
    /// For calls to this machine.
    pub local: Http,
    pub cache: Cache,
    pub downloads: Downloads,
    pub packages: Packages,
    pub membership: Option<ClusterAccess>,
    pub pause_archive: OnceCell<Result<PathBuf>>,
}

impl Machine {
    pub fn open(book: Book, options: &Options) -> Result<Self> {
        let (os, arch) = host::detect::platform()?;
        let (cache, http) = (Cache::new(paths::CACHE), Http::public()?);
        Ok(Self {
            arch,
            book,
            in_service: options.in_service,
            downloads: Downloads::new(http.clone(), cache.clone(), options.progress.clone()),
            packages: Packages::new(os.package_manager(), options.patience),
            membership: None,
            pause_archive: OnceCell::new(),
            local: Http::local()?,
            cache,
            http,
        })
    }

    /// What was installed from a URL once must come back with the same digest.
    pub fn fetch(&self, id: &Id, download: &Download) -> Fetching {
        self.book
            .read(|ledger| self.downloads.fetch(download, ledger.known_digest(id, &download.url)))
    }

    pub fn membership(&self) -> Result<&ClusterAccess> {
        self.membership.as_ref().ok_or_else(|| {
            Problem::new(
                "cannot reach the cluster",
                "the node has no identity yet",
                "Run `nodegraft init`.",
            )
        })
    }
}
