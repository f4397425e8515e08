//! What every verb needs of the machine.

use std::sync::Arc;

use jiff::Timestamp;
use model::Result;

use crate::discover::{Discovered, Mode};
use crate::resources::Backend;
use crate::state::{ClusterApi, LedgerStore, NodeSnapshot, StateDir};

pub type Node<P> = Discovered<<P as Platform>::Backend>;

pub trait Platform {
    type Backend: Backend + Clone;
    type Cluster: ClusterApi;

    fn state(&self) -> &StateDir;

    /// Whether this process belongs to `nodegraft.service`, so that nobody waits for its answer.
    fn in_daemon(&self) -> bool;

    fn now(&self) -> Timestamp;

    /// A backend with no identity, for work that needs no inputs.
    fn backend(&self, ledger: Arc<LedgerStore>) -> Result<Self::Backend>;

    /// The cluster that the machine has joined, or has begun to.
    fn cluster(&self) -> Result<Self::Cluster>;

    /// The inputs that last worked. Without a `snapshot`, the API server is asked briefly.
    async fn load_saved(
        &self,
        ledger: Arc<LedgerStore>,
        snapshot: Option<NodeSnapshot>,
        mode: Mode,
    ) -> Result<Node<Self>>;

    /// The same, for a caller that holds no lock and only reads.
    async fn saved_node(&self) -> Result<Node<Self>> {
        self.load_saved(self.state().open_ledger()?, None, Mode::DryRun).await
    }
}
