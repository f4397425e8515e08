//! The user's wish to stop.

use tokio::sync::watch;

/// The first calls the rollout off. The second leaves without waiting for the nodes' answers.
#[derive(Clone, Default)]
pub struct Interrupts(watch::Sender<usize>);

impl Interrupts {
    pub fn add(&self) {
        self.0.send_modify(|count| *count += 1);
    }

    pub fn has_come(&self) -> bool {
        *self.0.borrow() > 0
    }

    pub(super) async fn first(&self) {
        self.reach(1).await;
    }

    pub(super) async fn second(&self) {
        self.reach(2).await;
    }

    async fn reach(&self, wanted: usize) {
        let _ = self.0.subscribe().wait_for(|count| *count >= wanted).await;
    }
}
