//! Progress and logs: to the journal under systemd, and otherwise to standard error.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use host::download::Progress;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record};
use systemd_journal_logger::{JournalLog, connected_to_journal};

use crate::failure::Failure;

/// The bars are drawn only on a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// While a question is open, the log lines that would have been written over it.
static HELD_BACK: Mutex<Option<String>> = Mutex::new(None);

fn held_back() -> MutexGuard<'static, Option<String>> {
    HELD_BACK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_lines(lines: &str) {
    // A closed terminal must not stop a join halfway.
    let _ = BARS.suspend(|| std::io::stderr().write_all(lines.as_bytes()));
}

struct Console {
    began: Instant,
    journal: Option<JournalLog>,
}

pub fn start(verbose: bool) {
    let journal = connected_to_journal().then(JournalLog::new).and_then(Result::ok);
    let journal = journal.map(|journal| journal.with_syslog_identifier("nodegraft".into()));
    let _ = log::set_logger(Box::leak(Box::new(Console { began: Instant::now(), journal })));
    log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
}

pub fn finish() {
    let _ = BARS.clear();
    BARS.set_draw_target(ProgressDrawTarget::hidden());
}

pub fn fail(failure: &Failure) {
    log::error!("{failure}");
}

impl Log for Console {
    /// Only our own messages pass: libraries log whole requests, credentials included.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("nodegraft")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        if self.journal.as_ref().is_some_and(|journal| journal.journal_send(record).is_ok()) {
            return;
        }
        let line = match record.level() {
            Level::Error => format!("error: {}\n", record.args()),
            Level::Warn => format!("warning: {}\n", record.args()),
            _ => format!("[{:5.1}s] {}\n", self.began.elapsed().as_secs_f64(), record.args()),
        };
        match &mut *held_back() {
            Some(lines) => lines.push_str(&line),
            None => write_lines(&line),
        }
    }

    fn flush(&self) {}
}

/// The user's terminal, for questions. Until it is dropped, bars and logs keep off it, while the
/// work that they report goes on.
pub struct Terminal(Arc<File>);

impl Terminal {
    /// `None` unless standard error is a terminal: a program that captures it, as Terraform does,
    /// shows no question. Answers come from `/dev/tty`, since standard input may be the configuration.
    pub fn open() -> Option<Self> {
        if !std::io::stderr().is_terminal() {
            return None;
        }
        let device = File::open("/dev/tty").ok()?;
        *held_back() = Some(String::new());
        let _ = BARS.clear();
        BARS.set_draw_target(ProgressDrawTarget::hidden());
        Some(Self(Arc::new(device)))
    }

    /// The line that the user types, or `None` at the end of the input.
    pub async fn ask(&self, question: &str) -> Option<String> {
        std::io::stderr().write_all(question.as_bytes()).ok()?;
        let device = self.0.clone();
        let answer = host::blocking(move || BufReader::new(&*device).lines().next()?.ok()).await;
        if answer.is_none() {
            let _ = writeln!(std::io::stderr());
        }
        answer
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        BARS.set_draw_target(ProgressDrawTarget::stderr());
        write_lines(&held_back().take().unwrap_or_default());
    }
}

/// Logs the start of each download, and shows a bar for it.
pub fn download_progress() -> Progress {
    let bars = Mutex::new(BTreeMap::<String, ProgressBar>::new());
    Arc::new(move |name, done, total| {
        let mut bars = bars.lock().unwrap_or_else(PoisonError::into_inner);
        let bar = bars.entry(name.to_owned()).or_insert_with(|| {
            let size = total.map(|bytes| format!(" ({:.1} MB)", bytes as f64 / 1e6));
            tracing::info!("downloading {name}{}", size.unwrap_or_default());
            let style = ProgressStyle::with_template("{msg:>20} {bar:30} {decimal_bytes_per_sec}");
            let bar = ProgressBar::new(total.unwrap_or(u64::MAX)).with_message(name.to_owned());
            BARS.add(bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())))
        });
        bar.set_position(done);
        if total == Some(done) {
            bar.finish_and_clear();
        }
    })
}

/// One machine's latest word: a line that changes on a terminal, and elsewhere a line for each word.
pub struct Ticker {
    name: String,
    bar: ProgressBar,
}

impl Ticker {
    pub fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template("{prefix}: {wide_msg}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_spinner());
        let bar = ProgressBar::new_spinner().with_style(style).with_prefix(name.to_owned());
        Self { name: name.to_owned(), bar: BARS.add(bar) }
    }

    pub fn say(&self, word: &str) {
        if ProgressDrawTarget::stderr().is_hidden() {
            tracing::info!("{}: {word}", self.name);
        }
        self.bar.set_message(word.to_owned());
    }

    /// For the machine's own log, of which only warnings are kept unless `--verbose` is given.
    pub fn relay(&self, line: &str) {
        match line.strip_prefix("warning: ") {
            Some(warning) => tracing::warn!("{}: {warning}", self.name),
            None => tracing::debug!("{}: {line}", self.name),
        }
        self.bar.set_message(line.to_owned());
    }
}
