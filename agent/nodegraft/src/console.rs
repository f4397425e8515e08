//! Standard error, which log lines, progress bars and questions share.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use artifacts::download::Progress;
use fleet::frontend::{Frontend, Prompt, StatusLine};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::output;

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

/// Held back while a question is open.
pub fn write_log(line: &str) {
    match &mut *held_back() {
        Some(lines) => lines.push_str(line),
        None => write_lines(line),
    }
}

pub fn finish() {
    let _ = BARS.clear();
    BARS.set_draw_target(ProgressDrawTarget::hidden());
}

/// The user interface of the workstation commands.
pub struct Console;

impl Frontend for Console {
    fn print(&self, line: &str) -> model::Result<()> {
        output::line(line)
    }

    fn status_line(&self, host: &str) -> Box<dyn StatusLine> {
        Box::new(HostStatus::new(host))
    }

    fn prompt(&self) -> Option<Box<dyn Prompt>> {
        Some(Box::new(Terminal::open()?))
    }
}

/// The user's terminal, for questions. Until it is dropped, bars and logs keep off it, while the
/// work that they report goes on.
struct Terminal(Arc<File>);

impl Terminal {
    /// `None` unless standard error is a terminal: a tool that captures it, as Terraform does,
    /// shows no question. Answers come from `/dev/tty`, since standard input may be the configuration.
    fn open() -> Option<Self> {
        if !std::io::stderr().is_terminal() {
            return None;
        }
        let device = File::open("/dev/tty").ok()?;
        *held_back() = Some(String::new());
        let _ = BARS.clear();
        BARS.set_draw_target(ProgressDrawTarget::hidden());
        Some(Self(Arc::new(device)))
    }

    async fn read_answer(&self, question: &str) -> Option<String> {
        std::io::stderr().write_all(question.as_bytes()).ok()?;
        let device = self.0.clone();
        let answer =
            artifacts::blocking(move || BufReader::new(&*device).lines().next()?.ok()).await;
        if answer.is_none() {
            let _ = writeln!(std::io::stderr());
        }
        answer
    }
}

impl Prompt for Terminal {
    fn ask<'a>(&'a self, question: &'a str) -> LocalBoxFuture<'a, Option<String>> {
        self.read_answer(question).boxed_local()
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

/// A line that changes on a terminal, and elsewhere a log line for each status.
struct HostStatus {
    name: String,
    bar: ProgressBar,
}

impl HostStatus {
    fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template("{prefix}: {wide_msg}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_spinner());
        let bar = ProgressBar::new_spinner().with_style(style).with_prefix(name.to_owned());
        Self { name: name.to_owned(), bar: BARS.add(bar) }
    }
}

impl StatusLine for HostStatus {
    fn set(&self, status: &str) {
        if ProgressDrawTarget::stderr().is_hidden() {
            tracing::info!("{}: {status}", self.name);
        }
        self.bar.set_message(status.to_owned());
    }

    /// Only warnings are kept unless `--verbose` is given.
    fn relay(&self, line: &str) {
        match line.strip_prefix("warning: ") {
            Some(warning) => tracing::warn!("{}: {warning}", self.name),
            None => tracing::debug!("{}: {line}", self.name),
        }
        self.bar.set_message(line.to_owned());
    }
}
