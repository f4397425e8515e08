//! What nodeadm has left on a machine that it has set up.

use std::path::Path;

use artifacts::files;
use model::adoption::{TRACKER, Tracker};
use model::components::Inputs;
use model::{Problem, Result};

use crate::state::StateDir;

/// Whether the machine is nodeadm's, and no join by nodegraft has begun.
pub fn adoption_is_due() -> bool {
    Path::new(TRACKER).exists()
        && StateDir::system().ledger().is_ok_and(|ledger| ledger.profile.is_none())
}

pub fn is_being_adopted(inputs: &Inputs) -> bool {
    inputs.first_join && Path::new(TRACKER).exists()
}

pub fn check_is_adopted(command: &str) -> Result<()> {
    if !adoption_is_due() {
        return Ok(());
    }
    Err(Problem::new(
        format!("cannot {command} on a machine that nodeadm has set up"),
        "nodegraft has not taken it over yet",
        "Run `nodegraft init -c SOURCE` with nodeadm's configuration first. It keeps the node and its pods.",
    ))
}

pub fn tracker() -> Result<Option<Tracker>> {
    files::read(Path::new(TRACKER))?.as_deref().map(Tracker::parse).transpose()
}
