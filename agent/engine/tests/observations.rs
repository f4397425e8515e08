//! An observation that fails or hangs holds up no other.

use futures::FutureExt;
use futures::future::{pending, ready};
use model::Problem;
use model::resource::{Id, Observed};
use nodegraft_engine::resources::{OBSERVATION_TIMEOUT, Observations};
use tokio::time::{Instant, sleep};

#[tokio::test(start_paused = true)]
async fn the_others_are_seen_and_all_share_one_wait() {
    let unreadable = Problem::new("cannot read /broken", "I/O error", "Check the disk.");
    let slow = sleep(OBSERVATION_TIMEOUT / 2).map(|()| Ok(Observed::Absent));
    let began = Instant::now();
    let observations = Observations::gather([
        (Id::file("/hung"), pending().boxed()),
        (Id::file("/broken"), ready(Err(unreadable.clone())).boxed()),
        (Id::unit("hung.service"), pending().boxed()),
        (Id::file("/slow"), slow.boxed()),
        (Id::unit("fine.service"), ready(Ok(Observed::Present)).boxed()),
    ])
    .await;

    assert_eq!(began.elapsed(), OBSERVATION_TIMEOUT);
    assert_eq!(
        Vec::from_iter(observations.seen),
        [(Id::file("/slow"), Observed::Absent), (Id::unit("fine.service"), Observed::Present)]
    );
    let failed = observations.failed;
    assert_eq!(failed.len(), 3);
    assert_eq!(failed[&Id::file("/broken")], unreadable);
    assert_eq!(failed[&Id::file("/hung")].what, "cannot check file /hung");
}
