//! Order and concurrency within a pass.
#![allow(clippy::unwrap_used)]

use std::cell::RefCell;

use futures::FutureExt;
use model::Problem;
use model::plan::{Action, Change};
use model::resource::Id;
use nodegraft_engine::reconcile::run_in_order;
use tokio::sync::Barrier;

fn change(name: &str, after: &[&str]) -> Change {
    Change {
        action: Action::Create,
        id: Id::file(name),
        reason: String::new(),
        resource: None,
        after: after.iter().map(|name| Id::file(*name)).collect(),
        restarts: None,
        follows: false,
    }
}

#[test]
fn independent_changes_run_at_once() {
    let changes = [change("a", &[]), change("b", &[]), change("c", &[])];
    let all_three = Barrier::new(3);
    let mut pass = Box::pin(run_in_order(&changes, |_| all_three.wait().map(|_| Ok(()))));
    assert_eq!((0..10).find_map(|_| (&mut pass).now_or_never()), Some(Ok(())));
}

#[tokio::test]
async fn a_failure_holds_back_only_what_waits_for_it() {
    let changes = [
        change("last", &["good", "bad"]),
        change("bad", &[]),
        change("next", &["good"]),
        change("good", &[]),
    ];
    let tried = RefCell::new(Vec::new());
    let result = run_in_order(&changes, async |change| {
        tried.borrow_mut().push(change.id.name.clone());
        if change.id.name == "bad" { Err(Problem::new("bad", "", "")) } else { Ok(()) }
    })
    .await;
    assert_eq!(result.unwrap_err().what, "bad");
    assert_eq!(tried.take(), ["bad", "good", "next"]);
}

#[tokio::test]
async fn changes_that_wait_for_each_other_are_reported() {
    let result = run_in_order(&[change("a", &["b"]), change("b", &["a"])], async |_| Ok(())).await;
    assert_eq!(result.unwrap_err().cause, "it waits for itself");
}
