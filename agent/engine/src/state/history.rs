//! What the reconciles since the boot have done.

use artifacts::store;
use model::Result;
use model::repair::History;

use super::dir::StateDir;

const PATH: &str = "/run/nodegraft/history.json";
const FORMAT: u32 = 1;

impl StateDir {
    pub fn history(&self) -> History {
        store::load(&self.path(PATH), FORMAT).ok().flatten().unwrap_or_default()
    }

    /// The caller holds the converge lock.
    pub fn save_history(&self, history: &History) -> Result<()> {
        if *history == self.history() {
            return Ok(());
        }
        store::overwrite(&self.path(PATH), FORMAT, history)
    }
}
