//! Logs: to the journal under systemd, and otherwise to standard error.

use std::fmt::{self, Write};
use std::time::Instant;

use systemd_journal_logger::{JournalLog, connected_to_journal};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::console;
use crate::timeline::Timeline;

/// The timeline keeps every step, so it is not for a service.
pub fn start(verbose: bool, with_timeline: bool) {
    // Only our own messages pass: libraries log whole requests, credentials included.
    let ours =
        Targets::new().with_target("nodegraft", if verbose { Level::DEBUG } else { Level::INFO });
    let output = LogOutput { began: Instant::now(), journal: open_journal() };
    let timeline = if with_timeline { Some(Timeline::default()) } else { None };
    let subscriber = tracing_subscriber::registry().with(timeline).with(output).with(ours);
    let _ = tracing::subscriber::set_global_default(subscriber);
}

fn open_journal() -> Option<JournalLog> {
    if !connected_to_journal() {
        return None;
    }
    Some(JournalLog::new().ok()?.with_syslog_identifier("nodegraft".into()))
}

struct LogOutput {
    began: Instant,
    journal: Option<JournalLog>,
}

impl<S: Subscriber> Layer<S> for LogOutput {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = Message::default();
        event.record(&mut message);
        let Message(text) = message;
        if let Some(journal) = &self.journal
            && send(journal, event.metadata(), &text).is_ok()
        {
            return;
        }
        console::write_log(&match *event.metadata().level() {
            Level::ERROR => format!("error: {text}\n"),
            Level::WARN => format!("warning: {text}\n"),
            _ => format!("[{:5.1}s] {text}\n", self.began.elapsed().as_secs_f64()),
        });
    }
}

/// The journal's writer takes the `log` crate's records.
fn send(journal: &JournalLog, metadata: &Metadata<'_>, text: &str) -> std::io::Result<()> {
    let level = match *metadata.level() {
        Level::ERROR => log::Level::Error,
        Level::WARN => log::Level::Warn,
        Level::INFO => log::Level::Info,
        Level::DEBUG => log::Level::Debug,
        Level::TRACE => log::Level::Trace,
    };
    journal.journal_send(
        &log::Record::builder()
            .level(level)
            .target(metadata.target())
            .module_path(metadata.module_path())
            .file(metadata.file())
            .line(metadata.line())
            .args(format_args!("{text}"))
            .build(),
    )
}

/// An event's message, then its other fields as `name=value`.
#[derive(Default)]
struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, "{value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
