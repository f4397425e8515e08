//! The ledger's two copies.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nodegraft_engine::state::LedgerStore;

const COPIES: [&str; 2] = ["ledger.json", "ledger.copy.json"];

async fn owe(directory: &Path, unit: &str) {
    let store = LedgerStore::open(directory).unwrap();
    store.update(|ledger| ledger.restarts_owed.extend([unit.to_owned()])).await.unwrap();
}

fn owed(directory: &Path) -> usize {
    LedgerStore::open(directory).unwrap().read(|ledger| ledger.restarts_owed.len())
}

#[tokio::test]
async fn either_copy_is_enough_and_mends_the_other() {
    for damaged in COPIES {
        let directory = tempfile::tempdir().unwrap();
        owe(directory.path(), "a").await;
        fs::write(directory.path().join(damaged), "{\"format\": 1, \"gener").unwrap();
        assert_eq!(owed(directory.path()), 1);
        owe(directory.path(), "a").await;
        let [one, other] = COPIES.map(|name| fs::read(directory.path().join(name)).unwrap());
        assert_eq!(one, other);
    }
}

#[tokio::test]
async fn the_newer_copy_wins() {
    for stale in COPIES {
        let directory = tempfile::tempdir().unwrap();
        owe(directory.path(), "a").await;
        let earlier = fs::read(directory.path().join(stale)).unwrap();
        owe(directory.path(), "b").await;
        fs::write(directory.path().join(stale), earlier).unwrap();
        assert_eq!(owed(directory.path()), 2);
    }
}

#[tokio::test]
async fn an_update_that_changes_nothing_writes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    owe(directory.path(), "a").await;
    // While it is open, its inode cannot be given to a new file.
    let before = fs::File::open(directory.path().join(COPIES[0])).unwrap();
    owe(directory.path(), "a").await;
    assert_eq!(before.metadata().unwrap().nlink(), 1);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    owe(directory.path(), "a").await;
    fs::write(directory.path().join(COPIES[1]), "{\"format\": 99}").unwrap();
    assert!(LedgerStore::open(directory.path()).err().unwrap().cause.contains("format 99"));
}

#[tokio::test]
async fn a_ledger_with_unknown_words_is_refused_unless_its_copy_can_be_read() {
    let directory = tempfile::tempdir().unwrap();
    owe(directory.path(), "a").await;
    let [first, second] = COPIES.map(|name| directory.path().join(name));
    let later = fs::read_to_string(&first).unwrap().replace("\"goal\": null", "\"goal\": \"new\"");
    fs::write(first, &later).unwrap();
    assert_eq!(owed(directory.path()), 1);
    fs::write(second, &later).unwrap();
    assert!(LedgerStore::open(directory.path()).err().unwrap().cause.contains("newer nodegraft"));
}
