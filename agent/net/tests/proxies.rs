//! Proxies on loopback. Only they are asked for the names under `.invalid`.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use model::proxy::Proxy;
use model::{Problem, Secret};
use nodegraft_net::{Http, ProxyConfig, retrying};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::Instant;

fn config(url: &str, no_proxy: &[&str]) -> ProxyConfig {
    let settings = Proxy {
        https: Some(Secret::new(url)),
        http: Some(Secret::new(url)),
        no_proxy: no_proxy.iter().map(|&entry| entry.into()).collect(),
        ca_file: None,
    };
    ProxyConfig::new(settings, Ok(None))
}

/// A proxy that answers one request with `status`, and gives that request's head.
async fn proxy(status: &'static str) -> (ProxyConfig, JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://me:hunter2@{}", listener.local_addr().unwrap());
    let serve = tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap().into());
        }
        let reply = format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n");
        stream.write_all(reply.as_bytes()).await.unwrap();
        head
    });
    (config(&url, &[]), serve)
}

#[tokio::test]
async fn two_clients_in_one_process_each_use_their_own_proxy() {
    let (first, first_head) = proxy("200 OK").await;
    let (second, second_head) = proxy("204 No Content").await;
    let clients = [Http::public(&first).unwrap(), Http::public(&second).unwrap()];
    for (http, status) in clients.iter().zip([200, 204]) {
        let response = http.send(http.get(&format!("http://a.invalid/{status}"))).await.unwrap();
        assert_eq!(response.status(), status);
    }
    assert!(first_head.await.unwrap().starts_with("GET http://a.invalid/200 "));
    assert!(second_head.await.unwrap().starts_with("GET http://a.invalid/204 "));
}

#[tokio::test]
async fn a_dial_asks_for_a_tunnel_with_the_credentials() {
    let (config, head) = proxy("200 OK").await;
    config.dial("hub.invalid:8443").await.unwrap();
    let head = head.await.unwrap();
    assert!(head.starts_with("CONNECT hub.invalid:8443 "), "{head}");
    assert!(head.contains("Basic bWU6aHVudGVyMg=="), "{head}");
}

#[tokio::test]
async fn a_refused_tunnel_says_whether_credentials_would_help() {
    for (status, cause) in [("407 No", "wants credentials"), ("403 No", "forbids that host")] {
        let dialled = proxy(status).await.0.dial("a.invalid:443").await.unwrap_err();
        let http = Http::public(&proxy(status).await.0).unwrap();
        let requested = http.send(http.get("https://a.invalid/")).await.unwrap_err();
        for problem in [dialled, requested] {
            assert!(problem.cause.contains(cause), "{problem}");
            assert!(!problem.one_line().contains("hunter2"), "{problem}");
        }
    }
}

#[test]
fn exempt_hosts_and_this_machine_are_reached_directly() {
    let some = config("http://me:hunter2@proxy.test:3128", &[".corp.test", "192.0.2.0/24"]);
    assert_eq!(some.address_for("https://a.test").as_deref(), Some("proxy.test:3128"));
    for url in ["https://a.corp.test", "https://192.0.2.7", "http://localhost:10248"] {
        assert_eq!(some.address_for(url), None, "{url}");
    }
    assert_eq!(config("http://proxy.test", &["*"]).address_for("https://198.51.100.1"), None);
    assert!(!format!("{some:?}").contains("hunter2"));
}

#[tokio::test]
async fn an_unreadable_ca_file_fails_the_first_request_and_nothing_before() {
    let unreadable = Problem::new("cannot read spec.proxy.caFile", "", "");
    let http = Http::public(&ProxyConfig::new(Proxy::default(), Err(unreadable.clone()))).unwrap();
    assert_eq!(http.send(http.get("https://127.0.0.1:1/")).await.unwrap_err(), unreadable);
}

/// How many attempts a call gets that always fails so, and how long they take.
async fn attempts(problem: &Problem) -> (usize, Duration) {
    let began = Instant::now();
    let mut count = 0;
    let result = retrying(|| {
        count += 1;
        std::future::ready(Err::<(), _>(problem.clone()))
    });
    assert_eq!(result.await.as_ref(), Err(problem));
    (count, began.elapsed())
}

#[tokio::test(start_paused = true)]
async fn only_a_transient_failure_is_retried_and_never_in_step() {
    let permanent = Problem::new("a", "b", "c");
    assert_eq!(attempts(&permanent).await, (1, Duration::ZERO));
    let transient = permanent.transient();
    let mut waits = std::collections::BTreeSet::new();
    for _ in 0..10 {
        let (count, waited) = attempts(&transient).await;
        assert_eq!(count, 4);
        assert!((1400..3000).contains(&waited.as_millis()), "{waited:?}");
        waits.insert(waited);
    }
    assert!(waits.len() > 1);
}
