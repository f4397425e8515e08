//! The ledger's two copies.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use model::ledger::{Entry, Ledger, Prior};
use model::resource::Id;
use nodegraft_engine::state::{LedgerStore, StateDir};
use serde_json::Value;
use test_support::formats::fixture;

const COPIES: [&str; 2] = ["ledger.json", "ledger.copy.json"];
const PREVIOUS: &str = "ledger.previous.json";

async fn owe(directory: &Path, unit: &str) {
    let store = LedgerStore::open(directory).unwrap();
    store.update(|ledger| ledger.restarts_owed.extend([unit.to_owned()])).await.unwrap();
}

fn owed(directory: &Path) -> usize {
    LedgerStore::open(directory).unwrap().read(|ledger| ledger.restarts_owed.len())
}

#[tokio::test]
async fn either_copy_is_enough_and_repairs_the_other() {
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

fn document(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A node of release 0.1, whose binary has begun `upgrade --agent`. Gives its state directory.
fn on_trial(root: &Path) -> PathBuf {
    let directory = StateDir::under(root).path(model::paths::STATE_DIR);
    fs::create_dir_all(&directory).unwrap();
    for name in COPIES.into_iter().chain([PREVIOUS]) {
        fs::write(directory.join(name), fixture("2/from-1/distro-joined.json")).unwrap();
    }
    directory
}

fn claim_new_file(ledger: &mut Ledger) {
    ledger.claim(Id::file("/etc/new"), Entry::new("clone-guard", Prior::Absent));
}

fn save_flags(ledger: &mut Ledger) {
    ledger.last_known_good.as_mut().unwrap().flags = Some(Default::default());
}

#[tokio::test]
async fn a_new_ledger_has_format_2() {
    let directory = tempfile::tempdir().unwrap();
    owe(directory.path(), "a").await;
    assert_eq!(document(&directory.path().join(COPIES[0]))["format"], 2);
}

#[tokio::test]
async fn release_0_1_can_read_its_ledger_after_this_one_has_written_to_it() {
    let root = tempfile::tempdir().unwrap();
    let directory = on_trial(root.path());
    let mut expected = document(&directory.join(PREVIOUS))["entries"].take();
    expected["file:/etc/new"] =
        serde_json::json!({"recipe": "clone-guard", "origin": {"was": "absent"}});

    LedgerStore::open(&directory).unwrap().update(claim_new_file).await.unwrap();
    for name in COPIES {
        let written = document(&directory.join(name));
        assert_eq!(written["format"], 1);
        assert_eq!(written["entries"], expected);
    }
}

#[tokio::test]
async fn a_rollback_from_format_2_forgets_no_entry() {
    let root = tempfile::tempdir().unwrap();
    let directory = on_trial(root.path());
    let store = LedgerStore::open(&directory).unwrap();
    store.update(save_flags).await.unwrap();
    store.update(claim_new_file).await.unwrap();
    assert_eq!(document(&directory.join(COPIES[0]))["format"], 2);

    let previous = document(&directory.join(PREVIOUS));
    assert_eq!(previous["format"], 1);
    assert_eq!(previous["entries"]["file:/etc/new"]["origin"]["was"], "absent");
    assert_eq!(previous["accepted"]["flags"], Value::Null);
}

#[tokio::test]
async fn a_ledger_that_was_lost_on_trial_leaves_the_previous_one_whole() {
    let root = tempfile::tempdir().unwrap();
    let directory = on_trial(root.path());
    let before = document(&directory.join(PREVIOUS));
    COPIES.iter().for_each(|name| fs::remove_file(directory.join(name)).unwrap());
    LedgerStore::open(&directory).unwrap().update(claim_new_file).await.unwrap();
    assert_eq!(document(&directory.join(PREVIOUS)), before);
}
