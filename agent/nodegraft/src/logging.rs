//! Logs: to the journal under systemd, and otherwise to standard error.

use std::fmt::{self, Write};
use std::time::Instant;

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::console;
use crate::platform::Journal;
use crate::timeline::Timeline;

/// The timeline keeps every step, so it is not for a service.
pub fn start(verbose: bool, with_timeline: bool) {
    // Only our own messages pass: libraries log whole requests, credentials included.
    let ours =
        Targets::new().with_target("nodegraft", if verbose { Level::DEBUG } else { Level::INFO });
    let output = LogOutput { began: Instant::now(), journal: Journal::open() };
    let timeline = if with_timeline { Some(Timeline::default()) } else { None };
    let subscriber = tracing_subscriber::registry().with(timeline).with(output).with(ours);
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct LogOutput {
    began: Instant,
    journal: Option<Journal>,
}

impl<S: Subscriber> Layer<S> for LogOutput {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = Message::default();
        event.record(&mut message);
        let Message(text) = message;
        if let Some(journal) = &self.journal
            && journal.send(event.metadata(), &text).is_ok()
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
