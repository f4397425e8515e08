//! The machine that this process runs on.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use cluster::NodeClient;
use host::packages::Packages;
use jiff::Timestamp;
use model::Result;
use model::health::Health;

use crate::discover::{self, Discovered, Mode, SoftwareRequest};
use crate::ops::Platform;
use crate::ops::install::InstallSteps;
use crate::resources::{HostContext, HostOptions};
use crate::state::{LedgerStore, NodeSnapshot, StateDir};

/// How long a reboot or a new package of nodegraft waits for the system's own updates to end.
const PACKAGE_LOCK_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub type LinuxNode = Discovered<HostContext>;

pub struct Linux {
    state: StateDir,
    pub(super) options: HostOptions,
    pub(super) assessed: RefCell<Option<Health>>,
}

impl Linux {
    pub fn new(options: HostOptions) -> Self {
        Self { state: StateDir::system(), options, assessed: RefCell::default() }
    }

    pub(super) fn packages(&self) -> Result<Packages> {
        let (os, _) = host::detect::platform()?;
        Ok(Packages::new(os.package_manager(), PACKAGE_LOCK_TIMEOUT, &host::proxy::saved()))
    }

    /// The health after the latest repair, once. An upgrade repairs the node while it waits.
    pub fn take_assessment(&self) -> Option<Health> {
        self.assessed.take()
    }
}

impl Platform for Linux {
    type Backend = HostContext;
    type Cluster = NodeClient;

    fn state(&self) -> &StateDir {
        &self.state
    }

    fn in_daemon(&self) -> bool {
        self.options.in_daemon
    }

    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn backend(&self, ledger: Arc<LedgerStore>) -> Result<HostContext> {
        HostContext::open(ledger, &self.options, &host::proxy::saved())
    }

    fn cluster(&self) -> Result<NodeClient> {
        self.state.client()
    }

    async fn load_saved(
        &self,
        ledger: Arc<LedgerStore>,
        snapshot: Option<NodeSnapshot>,
        mode: Mode,
    ) -> Result<LinuxNode> {
        discover::saved::load_saved(ledger, snapshot, &self.options, mode).await
    }
}

impl InstallSteps for Linux {
    async fn discover_software(
        &self,
        request: &SoftwareRequest<'_>,
        ledger: Arc<LedgerStore>,
    ) -> Result<LinuxNode> {
        discover::install::discover(request, ledger, &self.options).await
    }
}
