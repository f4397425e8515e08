//! The compiler, and a queue of updates for each node that has subscribed to it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use model::firewall::allow::SecurityGroup;
use netpol::compiler::{Compiler, SubscriberId};
use netpol::rules::{PodAddresses, Update};
use overlay::lock;
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;

use crate::control::mirror::Freshness;

/// A node that falls this far behind is cut off, and starts over.
const MAX_QUEUED: usize = 1024;
/// The changes of this long go out together.
const BATCH_TIME: Duration = Duration::from_millis(10);

pub struct PolicyFeed {
    state: Mutex<FeedState>,
    changed: Notify,
    pub freshness: Freshness,
}

struct FeedState {
    compiler: Compiler,
    queues: BTreeMap<SubscriberId, mpsc::Sender<Update>>,
}

impl PolicyFeed {
    pub fn new(security_groups: Vec<SecurityGroup>) -> Self {
        let freshness = Freshness::stale("it has not listed the cluster's pods and policies");
        let state = FeedState { compiler: Compiler::new(security_groups), queues: BTreeMap::new() };
        Self { state: Mutex::new(state), changed: Notify::new(), freshness }
    }

    /// For a hub whose nodes have another CNI.
    pub(in crate::control) async fn serve_only_security_groups(&self) {
        self.freshness.set_current();
        self.distribute().await
    }

    /// It ends every subscription, since the groups are only in a node's first update.
    pub(in crate::control) fn set_security_groups(&self, security_groups: Vec<SecurityGroup>) {
        let mut state = lock(&self.state);
        state.compiler.set_security_groups(security_groups);
        state.queues.clear();
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Compiler) -> T) -> T {
        self.changed.notify_one();
        change(&mut lock(&self.state).compiler)
    }

    /// Call it once the feed is current. The first update holds all of the node's rules.
    pub fn subscribe(
        &self,
        node: &str,
        addresses: PodAddresses,
    ) -> (Subscription<'_>, mpsc::Receiver<Update>) {
        let (queue, updates) = mpsc::channel(MAX_QUEUED);
        let mut state = lock(&self.state);
        let id = state.compiler.subscribe(node, addresses);
        state.queues.insert(id, queue);
        self.changed.notify_one();
        (Subscription { feed: self, id }, updates)
    }

    pub(super) async fn distribute(&self) -> ! {
        loop {
            self.changed.notified().await;
            {
                let FeedState { compiler, queues } = &mut *lock(&self.state);
                for (id, update) in compiler.flush() {
                    if queues.get(&id).is_some_and(|queue| queue.try_send(update).is_err()) {
                        queues.remove(&id);
                    }
                }
            }
            sleep(BATCH_TIME).await;
        }
    }
}

/// It ends when it is dropped.
pub struct Subscription<'a> {
    feed: &'a PolicyFeed,
    id: SubscriberId,
}

impl Subscription<'_> {
    pub fn report(&self, addresses: PodAddresses) {
        self.feed.change(|compiler| compiler.report_addresses(self.id, addresses));
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        lock(&self.feed.state).queues.remove(&self.id);
        self.feed.change(|compiler| compiler.unsubscribe(self.id));
    }
}
