//! Downloads into the cache: all at once, resumed where they broke off, and unpacked and checked
//! while the bytes arrive.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use model::release::Download;
use model::{Digest, Problem, Result};
use net::Http;
use reqwest::{StatusCode, header};
use tokio::sync::mpsc;
use tracing::Instrument;

use crate::blocking;
use crate::cache::Cache;
use crate::files::{self, Explain, Staged, copy_and_digest};

/// No artifact comes near this size, and a broken server must not fill the disk.
pub const MAX_BYTES: u64 = 1 << 30;
/// Between connections. It starts over whenever one has brought a byte.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(35))
    .with_factor(4.0)
    .with_max_times(4)
    .with_jitter();

/// Is called with a download's name, the bytes so far and, if known, the total.
pub type Progress = Arc<dyn Fn(&str, u64, Option<u64>) + Send + Sync>;
pub type Fetching = Shared<BoxFuture<'static, Result<Digest>>>;

pub struct Downloads {
    worker: Worker,
    started: Mutex<BTreeMap<String, Fetching>>,
}

#[derive(Clone)]
struct Worker {
    http: Http,
    cache: Cache,
    progress: Progress,
}

impl Downloads {
    pub fn new(http: Http, cache: Cache, progress: Progress) -> Self {
        Self { worker: Worker { http, cache, progress }, started: Mutex::default() }
    }

    /// Starts the download unless it has started. It runs whether or not the result is awaited.
    /// With a `known` digest that the cache holds, the network is not used.
    pub fn fetch(&self, download: &Download, known: Option<&Digest>) -> Fetching {
        let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        let start = || {
            let work = self.worker.clone().obtain(download.clone(), known.cloned());
            // It may outlast the step that has started it.
            let name = format!("download {}", download.name);
            let task =
                tokio::spawn(work.instrument(tracing::debug_span!(parent: None, "step", name)));
            let what = format!("cannot download {}", download.name);
            let result = task.map(|joined| match joined {
                Ok(result) => result.map_err(|problem| problem.during(what)),
                Err(error) => Err(Problem::new(what, error.to_string(), "Run the command again.")),
            });
            result.boxed().shared()
        };
        started.entry(download.url.clone()).or_insert_with(start).clone()
    }
}

impl Worker {
    async fn obtain(self, download: Download, known: Option<Digest>) -> Result<Digest> {
        let expected = match known.or_else(|| self.cache.digest_of_url(&download.url)) {
            Some(digest) => digest,
            None => self.published_digest(&download).await?,
        };
        let cache = self.cache.clone();
        let digest = expected.clone();
        if blocking(move || cache.holds(&digest)).await {
            return Ok(expected);
        }
        // A mismatch may come from the link or from an old partial file, so start over once.
        let mut verdict = self.transfer(&download, &expected).await?;
        if verdict.is_err() {
            tracing::info!("{} does not match its checksum; fetching it again", download.name);
            verdict = self.transfer(&download, &expected).await?;
        }
        verdict.map(|()| expected.clone()).map_err(|found| {
            Problem::new(
                format!("{} fails its checksum", download.gzip_url.as_ref().unwrap_or(&download.url)),
                format!("the published SHA-256 is {expected}, but {found}"),
                "Nothing was installed from it. Check any proxy or mirror in between, then try again.",
            )
        })
    }

    async fn published_digest(&self, download: &Download) -> Result<Digest> {
        let list = self.http.fetch(|| self.http.get(&download.checksum_url), 1 << 20).await?;
        let file = download.url.rsplit('/').next().unwrap_or_default();
        Digest::from_checksums(&model::text::decode(&list), file).ok_or_else(|| {
            Problem::new(
                format!("cannot use the checksum file {}", download.checksum_url),
                format!("it holds no SHA-256 for {file}"),
                "Check any proxy or mirror in between, then try again.",
            )
        })
    }

    /// The inner error says what arrived in place of the expected bytes.
    async fn transfer(&self, download: &Download, expected: &Digest) -> Result<Result<(), String>> {
        let gzipped = download.gzip_url.is_some();
        let partial = self.cache.partial(&format!(
            "{}-{expected}{}",
            download.name,
            if gzipped { ".gz" } else { "" }
        ));
        if let Some(directory) = partial.parent() {
            files::make_directory(directory, 0o700)?;
        }
        let partial_file = OpenOptions::new()
            .append(true)
            .create(true)
            .open(&partial)
            .or_explain("write", &partial)?;
        let offset = partial_file.metadata().or_explain("read", &partial)?.len();
        let earlier = File::open(&partial).or_explain("read", &partial)?.take(offset);

        let (sender, receiver) = mpsc::channel(64);
        let stream = earlier.chain(Incoming { receiver, chunk: Bytes::new(), partial_file });
        let target = self.cache.path(expected);
        let (received, stored) = tokio::join!(
            self.receive(download, offset, sender),
            blocking(move || store(stream, gzipped, &target))
        );
        // What arrived before a network failure stays, for the next run to go on from.
        received?;
        let _ = fs::remove_file(&partial);
        match stored? {
            (staged, Some(digest)) if digest == *expected => {
                blocking(|| staged.commit()).await.map(Ok)
            }
            (_, Some(digest)) => Ok(Err(format!("the download has {digest}"))),
            (_, None) => Ok(Err("the download is not intact gzip".into())),
        }
    }

    async fn receive(
        &self,
        download: &Download,
        mut offset: u64,
        sender: mpsc::Sender<Bytes>,
    ) -> Result<()> {
        let mut backoff = BACKOFF.build();
        loop {
            let before = offset;
            let Err(problem) = self.connection(download, &mut offset, &sender).await else {
                return Ok(());
            };
            if offset > before {
                backoff = BACKOFF.build();
            }
            if !problem.is_transient() {
                return Err(problem);
            }
            let Some(delay) = backoff.next() else { return Err(problem) };
            tracing::debug!("resuming {} at byte {offset}: {}", download.name, problem.one_line());
            tokio::time::sleep(delay).await;
        }
    }

    async fn connection(
        &self,
        download: &Download,
        offset: &mut u64,
        sender: &mpsc::Sender<Bytes>,
    ) -> Result<()> {
        let mut request = self.http.get(download.gzip_url.as_ref().unwrap_or(&download.url));
        if *offset > 0 {
            request = request.header(header::RANGE, format!("bytes={offset}-"));
        }
        let response = self.http.send(request).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(());
        }
        let mut response = net::successful(response)?;
        // A server that ignores the range sends everything again.
        let mut position =
            if response.status() == StatusCode::PARTIAL_CONTENT { *offset } else { 0 };
        let total = response.content_length().map(|rest| position + rest);
        while let Some(mut chunk) = net::next_chunk(&mut response).await? {
            let repeated = (*offset - position).min(chunk.len() as u64);
            position += chunk.len() as u64;
            chunk.advance(repeated as usize);
            *offset = position.max(*offset);
            (self.progress)(&download.name, *offset, total);
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// The bytes from the network. Each is also added to the partial file.
struct Incoming {
    receiver: mpsc::Receiver<Bytes>,
    chunk: Bytes,
    partial_file: File,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.receiver.blocking_recv() else { return Ok(0) };
            self.partial_file.write_all(&chunk)?;
            self.chunk = chunk;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

/// Writes the plain bytes beside `target`. There is no digest if they cannot be unpacked.
fn store(
    stream: impl Read + 'static,
    gzipped: bool,
    target: &Path,
) -> Result<(Staged, Option<Digest>)> {
    let plain: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(stream)) } else { Box::new(stream) };
    Staged::file(target, 0o600, |file| match copy_and_digest(plain.take(MAX_BYTES), file) {
        Err(error) if is_damage(&error) => Ok(None),
        result => result.map(Some),
    })
}

fn is_damage(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof
    )
}
