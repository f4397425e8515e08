//! The WireGuard key of the hub's own tunnel.

use std::path::Path;

use artifacts::store;
use model::Result;
use overlay::enrolment::PrivateKey;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct KeyFile {
    name: String,
    key: PrivateKey,
}

/// A key stays claimed by its name, so a renamed machine makes a new one.
pub fn load_or_create(state_dir: &Path, name: &str) -> Result<PrivateKey> {
    let path = state_dir.join("key.json");
    if let Some(file) = store::load::<KeyFile>(&path, FORMAT)?
        && file.name == name
    {
        return Ok(file.key);
    }
    let file = KeyFile { name: name.to_owned(), key: PrivateKey::generate() };
    store::save(&path, FORMAT, &file)?;
    Ok(file.key)
}
