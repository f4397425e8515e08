//! A lock carries its holder's progress to whoever waits for it. The count of progress belongs to the
//! process, so this test has one to itself.
#![allow(clippy::unwrap_used)]

use std::time::{Duration, SystemTime};

use futures::poll;
use nodegraft_host::lock::Lock;
use nodegraft_host::progress;

#[tokio::test(start_paused = true)]
async fn a_waiter_makes_progress_only_when_the_holder_does() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lock");
    let held = Lock::acquire(&path, "holder", |_| {}).await.unwrap();
    std::fs::File::open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let mut waiter = Box::pin(Lock::acquire(&path, "waiter", |_| {}));
    let mut has_progressed_in_a_minute = async || {
        let before = progress::count();
        for _ in 0..60 {
            assert!(poll!(&mut waiter).is_pending());
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        progress::count() != before
    };
    assert!(!has_progressed_in_a_minute().await);
    progress::note();
    assert!(has_progressed_in_a_minute().await);
    drop(held);
    waiter.await.unwrap();
}
