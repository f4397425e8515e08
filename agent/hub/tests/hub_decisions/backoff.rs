//! The delays of the retry loops.

use std::collections::BTreeSet;
use std::io;

use kube::runtime::utils::Backoff;
use nodegraft_hub::backoff::{WatchBackoff, retry_socket};
use tokio::time::Instant;

use crate::support::advance;

#[tokio::test(start_paused = true)]
async fn a_watchs_delays_grow_while_each_list_fails_and_start_over_after_a_success() {
    let mut backoff = WatchBackoff::default();
    for least in [200, 400, 800, 1600, 2000, 2000] {
        backoff.reset();
        let delay = backoff.next().unwrap().as_millis();
        assert!((least..=2 * least).contains(&delay), "{delay} ms");
    }
    assert!(backoff.by_ref().take(10).collect::<BTreeSet<_>>().len() > 1, "there is no jitter");
    advance(11).await;
    assert!(backoff.next().unwrap().as_millis() <= 400);
}

#[tokio::test(start_paused = true)]
async fn an_accept_that_fails_at_once_is_not_repeated_at_once() {
    let began = Instant::now();
    let mut calls = 0;
    let accept = || {
        calls += 1;
        assert!(calls < 60, "{calls} calls in {:?}", began.elapsed());
        let is_over = began.elapsed().as_secs() >= 10;
        std::future::ready(if is_over {
            Ok(())
        } else {
            Err(io::Error::other("no descriptor is free"))
        })
    };
    retry_socket(accept).await;
    assert_eq!(began.elapsed().as_secs(), 10);
}
