//! The hubs that a node has been told of, kept for a boot at which the configured ones are gone.
//!
//! Root and the overlay's service each keep a file, and fill it only from their own connections.

use std::path::Path;

use artifacts::store;
use mesh::map::ListedHub;
use model::{Result, paths};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    /// Once others are configured the list is void, or it would hide a mistake in those.
    configured: Vec<String>,
    hubs: Vec<ListedHub>,
}

pub struct LearntHubs<'a> {
    path: &'a Path,
    configured: &'a [String],
}

impl<'a> LearntHubs<'a> {
    pub fn of_root(configured: &'a [String]) -> Self {
        Self { path: Path::new(paths::LEARNT_HUBS), configured }
    }

    pub(crate) fn of_service(configured: &'a [String]) -> Self {
        Self { path: Path::new(paths::OVERLAY_HUBS), configured }
    }

    /// A file that cannot be read is filled again.
    pub fn load(&self) -> Vec<ListedHub> {
        let saved = store::load::<Saved>(self.path, FORMAT).ok().flatten();
        let saved = saved.filter(|saved| saved.configured == self.configured);
        saved.map(|saved| saved.hubs).unwrap_or_default()
    }

    /// An empty list is that of a hub with release 0.1, which says nothing of the others.
    pub fn save(&self, hubs: &[ListedHub]) -> Result<()> {
        if hubs.is_empty() || hubs == self.load() {
            return Ok(());
        }
        let saved = Saved { configured: self.configured.to_vec(), hubs: hubs.to_vec() };
        store::overwrite(self.path, FORMAT, &saved)
    }

    /// The configured addresses, and then the others.
    pub fn addresses(&self) -> Vec<String> {
        let mut addresses = self.configured.to_vec();
        for address in self.load().into_iter().filter_map(|hub| hub.address) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_holds_until_other_hubs_are_configured() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("hubs.json");
        let learnt = LearntHubs { path, configured: &["b:443".into()] };
        let listed = [("a", Some("a:443")), ("b", Some("b:443")), ("c", None)]
            .map(|(name, at)| ListedHub { name: name.into(), address: at.map(Into::into) });
        learnt.save(&listed).unwrap();
        learnt.save(&[]).unwrap();
        assert_eq!(learnt.addresses(), ["b:443", "a:443"]);
        assert_eq!(LearntHubs { path, configured: &["x:443".into()] }.addresses(), ["x:443"]);

        std::fs::write(path, "{").unwrap();
        assert_eq!(learnt.addresses(), ["b:443"]);
        learnt.save(&listed).unwrap();
        assert_eq!(learnt.load(), listed);
    }

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<Saved>("2/hubs.json");
    }
}
