//! The control socket, as scripts and other releases see it.
#![allow(clippy::unwrap_used)]

use std::cell::Cell;
use std::io;
use std::time::Duration;

use futures::{StreamExt, stream};
use model::{ErrorKind, Problem, Result};
use nodegraft_overlay::control::{self, PathKind, Request};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

async fn answer(request: Request) -> Result<Value> {
    match request {
        Request::Ping { peer } => Err(Problem::new(peer, "why", "fix").transient()),
        Request::Status | Request::Netcheck => Ok(json!("fine")),
    }
}

#[tokio::test(start_paused = true)]
async fn accept_errors_are_waited_out_and_the_next_client_is_served() {
    let (mut client, server) = tokio::io::duplex(4096);
    client.write_all(b"{\"command\":\"status\",\"version\":1}\n").await.unwrap();
    let attempts = Cell::new(0);
    let began = Instant::now();
    let errors = stream::repeat_with(|| Err(io::Error::from_raw_os_error(nix::libc::EMFILE)));
    let errors = errors.take(50).inspect(|_| attempts.set(attempts.get() + 1));
    control::serve_clients(errors.chain(stream::iter([Ok(server)])), answer).await;

    assert_eq!(attempts.get(), 50);
    assert!(began.elapsed() >= Duration::from_secs(5));
    let mut reply = String::new();
    client.read_to_string(&mut reply).await.unwrap();
    let reply: Value = serde_json::from_str(&reply).unwrap();
    assert_eq!(reply, json!({"version": 1, "result": "fine"}));
}

#[tokio::test]
async fn an_error_crosses_the_socket_with_its_kind() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("control.sock");
    let listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
    let request = Request::Ping { peer: "what".into() };
    let problem = tokio::select! {
        ended = control::serve(listener, answer) => panic!("{ended:?}"),
        asked = control::ask::<Value>(path.to_str().unwrap(), &request, "") => asked.unwrap_err(),
    };
    assert_eq!(problem, Problem::new("what", "why", "fix").with_kind(ErrorKind::Transient));
}

#[test]
fn a_path_has_the_words_of_release_0_1() {
    use PathKind::{Direct, Idle, Lan, Relay, Unknown};
    for (kind, word) in [(Lan, "lan"), (Direct, "direct"), (Relay, "relay"), (Idle, "idle")] {
        assert_eq!(json!(kind), word);
        assert_eq!(kind.to_string(), word);
        assert_eq!(serde_json::from_value::<PathKind>(json!(word)).unwrap(), kind);
    }
    assert_eq!(serde_json::from_value::<PathKind>(json!("mapped")).unwrap(), Unknown);
}
