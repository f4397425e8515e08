//! What observing and applying have to work with.

use std::path::{Path, PathBuf};

use host::cache::Cache;
use host::download::{Downloads, Fetching};
use host::net::Http;
use host::packages::Packages;
use model::facts::Facts;
use model::os::Arch;
use model::release::Download;
use model::resource::Id;
use model::{Problem, Result, paths};
use tokio::sync::OnceCell;

use crate::admission::Membership;
use crate::book::Book;
use crate::session::Options;

pub struct Machine {
    pub arch: Arch,
    pub book: Book,
    pub http: Http,
    pub cache: Cache,
    /// Copies of the files that we replaced.
    pub originals: Cache,
    pub downloads: Downloads,
    pub packages: Packages,
    pub membership: Option<Membership>,
    pub pause_archive: OnceCell<Result<PathBuf>>,
}

impl Machine {
    pub fn open(facts: &Facts, options: &Options) -> Result<Self> {
        let (state, http) = (Path::new(paths::STATE_DIR), Http::public()?);
        let cache = Cache::new(state.join("cache"));
        Ok(Self {
            arch: facts.arch,
            book: Book::open(state)?,
            originals: Cache::new(state.join("originals")),
            downloads: Downloads::new(http.clone(), cache.clone(), options.progress.clone()),
            packages: Packages::new(facts.os.package_manager(), options.patience),
            membership: None,
            pause_archive: OnceCell::new(),
            cache,
            http,
        })
    }

    /// What was installed from a URL once must come back with the same digest.
    pub fn fetch(&self, id: &Id, download: &Download) -> Fetching {
        self.book.read(|ledger| {
            self.downloads.fetch(download, ledger.verified_digest(id, &download.url))
        })
    }

    pub fn membership(&self) -> Result<&Membership> {
        self.membership.as_ref().ok_or_else(|| {
            Problem::new(
                "cannot reach the cluster",
                "the node has no identity yet",
                "Run `nodegraft init`.",
            )
        })
    }
}
