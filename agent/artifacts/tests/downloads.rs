//! Downloads from a server on loopback that breaks off, lies or fails.
#![allow(clippy::unwrap_used)]

use std::sync::{Arc, Mutex};

use model::release::Download;
use model::{Digest, Result};
use net::Http;
use nodegraft_artifacts::cache::Cache;
use nodegraft_artifacts::download::Downloads;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

const CONTENT: &str = "0123456789";

/// Downloads [`CONTENT`] from a server that answers each offset with `reply`. Also gives the offsets
/// that were asked for.
async fn download(reply: fn(usize) -> String) -> (Result<Vec<u8>>, Vec<usize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/kubelet", listener.local_addr().unwrap());
    let offsets = Arc::new(Mutex::new(Vec::new()));
    let asked = offsets.clone();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                head.push(stream.read_u8().await.unwrap().into());
            }
            let range = head.split_once("bytes=").and_then(|(_, rest)| rest.split_once('-'));
            let offset = range.map_or(0, |(offset, _)| offset.parse().unwrap());
            asked.lock().unwrap().push(offset);
            stream.write_all(reply(offset).as_bytes()).await.unwrap();
        }
    });
    let directory = tempfile::tempdir().unwrap();
    let cache = Cache::new(directory.path());
    let downloads = Downloads::new(Http::local().unwrap(), cache.clone(), Arc::new(|_, _, _| {}));
    let download =
        Download { name: "kubelet".into(), checksum_url: url.clone(), url, gzip_url: None };
    let result = downloads.fetch(&download, Some(&Digest::of(CONTENT))).await;
    assert_eq!(cache.holds(&Digest::of(CONTENT)), result.is_ok());
    let offsets = offsets.lock().unwrap().clone();
    (result.map(|digest| std::fs::read(cache.path(&digest)).unwrap()), offsets)
}

fn response(status: u16, length: usize, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
}

#[tokio::test]
async fn a_download_resumes_for_as_long_as_it_makes_progress() {
    let one_byte = |offset| response(206, CONTENT.len() - offset, &CONTENT[offset..=offset]);
    let (bytes, offsets) = download(one_byte).await;
    assert_eq!(bytes.unwrap(), CONTENT.as_bytes());
    assert_eq!(offsets, Vec::from_iter(0..CONTENT.len()));
}

#[tokio::test]
async fn a_server_that_ignores_the_range_adds_no_byte_twice() {
    let from_start = |offset| response(200, 10, if offset == 0 { &CONTENT[..4] } else { CONTENT });
    let (bytes, offsets) = download(from_start).await;
    assert_eq!(bytes.unwrap(), CONTENT.as_bytes());
    assert_eq!(offsets, [0, 4]);
}

#[tokio::test]
async fn wrong_bytes_are_fetched_once_more_and_never_kept() {
    let (bytes, offsets) = download(|_| response(200, 3, "bad")).await;
    assert!(bytes.unwrap_err().cause.contains("fails its checksum"));
    assert_eq!(offsets, [0, 0]);
}

#[tokio::test]
async fn a_missing_file_is_not_asked_for_again() {
    let (bytes, offsets) = download(|_| response(404, 0, "")).await;
    assert!(bytes.unwrap_err().cause.contains("404"));
    assert_eq!(offsets, [0]);
}
