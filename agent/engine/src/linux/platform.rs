//! The machine that this process runs on.

use std::sync::Arc;

use cluster::NodeClient;
use jiff::Timestamp;
use model::Result;

use crate::discover::{self, Discovered, Mode, SoftwareRequest};
use crate::ops::Platform;
use crate::ops::install::InstallSteps;
use crate::resources::{HostContext, HostOptions};
use crate::state::{LedgerStore, NodeSnapshot, StateDir};

pub type LinuxNode = Discovered<HostContext>;

pub struct Linux {
    state: StateDir,
    pub(super) options: HostOptions,
}

impl Linux {
    pub fn new(options: HostOptions) -> Self {
        Self { state: StateDir::system(), options }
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

    async fn recall(
        &self,
        ledger: Arc<LedgerStore>,
        snapshot: Option<NodeSnapshot>,
        mode: Mode,
    ) -> Result<LinuxNode> {
        discover::saved::recall(ledger, snapshot, &self.options, mode).await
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
