//! One nodegraft command on another machine, followed to its end over as many connections as it takes.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use model::shell::quote;
use model::{Digest, Problem, Result, Secret};
use serde_json::Value;

use super::Session;
use crate::console::Ticker;

const SCRIPT: &str = include_str!("job.sh");
/// How long a machine may stay out of reach in the middle of a job.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Job<'a> {
    pub arguments: Vec<String>,
    /// Its standard input.
    pub config: Option<&'a Secret>,
    /// Without one, the machine's own nodegraft runs.
    pub program: Option<&'a [u8]>,
}

pub enum Ending {
    /// What the command printed.
    Done(Value),
    /// The machine has no nodegraft.
    Absent,
    /// It has none, but the identity from a join that failed.
    Unfinished,
}

impl Ending {
    pub fn printed(self) -> Result<Value> {
        match self {
            Self::Done(report) => Ok(report),
            Self::Absent | Self::Unfinished => Err(Problem::new(
                "that machine is not a node",
                "it has no /usr/bin/nodegraft",
                "Join it with `nodegraft add`.",
            )),
        }
    }
}

#[derive(Default)]
struct Heard {
    started: bool,
    log: Vec<String>,
    out: String,
    error: Option<Problem>,
    end: Option<String>,
}

impl Job<'_> {
    pub async fn run(&self, session: &Session, ticker: &Ticker) -> Result<Ending> {
        let id = format!("nodegraft-job-{}", uuid::Uuid::new_v4().simple());
        let config = BASE64_STANDARD.encode(self.config.map_or("", Secret::expose));
        let digest = self.program.map(Digest::of).map(|one| one.to_string()).unwrap_or_default();
        let verbose = log::max_level() >= log::Level::Debug;
        let more = ["--output-format=json"].into_iter().chain(verbose.then_some("--verbose"));
        let words = command_line(self.arguments.iter().map(String::as_str).chain(more));
        let mut call = format!("start {id} '{config}' '{digest}' {words}");
        let (mut input, mut heard, mut last_word) =
            (self.program.unwrap_or_default(), Heard::default(), Instant::now());
        let end = loop {
            heard.out.clear();
            let hear = |kind: &str, text: &str| {
                (heard.started, last_word) = (true, Instant::now());
                match kind {
                    "log" => {
                        ticker.relay(text);
                        heard.log.push(text.into());
                    }
                    "out" => heard.out += text,
                    "error" => heard.error = serde_json::from_str(text).ok().map(printable),
                    "end" => heard.end = Some(text.into()),
                    _ => {}
                }
            };
            let connected = Instant::now();
            let hangup = session.run(&format!("{SCRIPT}\n{call}\n"), input, hear).await?;
            if let Some(end) = heard.end.take() {
                break end;
            }
            if last_word >= connected {
                last_word = Instant::now();
                ticker.say("the connection was lost; the job goes on, and is followed again");
            }
            if !hangup.of_link || last_word.elapsed() > PATIENCE {
                let problem = session.explain(&hangup);
                return Err(match heard.started {
                    true => problem.fixed_by(
                        "The job goes on there. See `nodegraft status` on it, or run this again.",
                    ),
                    false => problem,
                });
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            (call, input) = (format!("follow {id} {}", heard.log.len()), &[]);
        };
        let _ = session.run(&format!("{SCRIPT}\nforget {id}\n"), &[], |_, _| {}).await;
        conclude(&end, &heard)
    }
}

/// One word for the script, which writes it into a second script.
fn command_line<'a>(arguments: impl Iterator<Item = &'a str>) -> String {
    quote(&arguments.map(quote).collect::<Vec<_>>().join(" "))
}

fn conclude(end: &str, heard: &Heard) -> Result<Ending> {
    let cut_short = |cause| {
        Problem::new("the job did not finish", cause, "Run the command again, which takes it up.")
    };
    match end {
        "0" => serde_json::from_str(&heard.out)
            .map(Ending::Done)
            .map_err(|_| cut_short("its result was not understood")),
        "absent" => Ok(Ending::Absent),
        "unfinished" => Ok(Ending::Unfinished),
        "no-systemd" => Err(Problem::new(
            "cannot work without systemd",
            "systemd is not that machine's running init system",
            "Use one of the supported systems.",
        )),
        "lost" => {
            Err(cut_short("the connection broke before it began, or the machine has restarted"))
        }
        _ => Err(heard.error.clone().unwrap_or_else(|| {
            let tail = host::last_lines(&heard.log.join("\n"), 3);
            Problem { cause: format!("it ended with the status {end}: {tail}"), ..cut_short("") }
        })),
    }
}

/// JSON can carry control characters, and a machine must not drive the workstation's terminal.
fn printable(problem: Problem) -> Problem {
    let clean = |text: String| text.replace(|c: char| c.is_control() && c != '\n', "");
    Problem {
        what: clean(problem.what),
        cause: clean(problem.cause),
        fix: clean(problem.fix),
        ..problem
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_passes_both_shells_as_one_argument() {
        let writes_the_call = SCRIPT.lines().find(|line| line.contains("/proc/self/fd/3")).unwrap();
        let line = writes_the_call.replace("/proc/self/fd/3", "show");
        kit::random::cases(50, |random| {
            let arguments = [(); 4].map(|()| kit::random::text(random));
            let script = format!(
                "show() {{ printf '%s\\0' \"$@\"; }}; start() {{ {line}\n}}; eval \"$(start {})\"",
                command_line(arguments.iter().map(String::as_str))
            );
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), arguments.join("\0") + "\0");
        });
    }
}
