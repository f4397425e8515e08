//! Decides when a reconcile runs, and notices one that does not end.

use std::time::Duration;

use engine::ops::repair::RepairReport;
use engine::state::NodeSnapshot;
use jiff::Timestamp;
use model::health::{Health, State};
use model::{Problem, Result};
use tokio::time::{Instant, sleep, timeout};

use super::backoff::{Delays, MAX_DELAY};
use super::child::{Message, Reconcile};
use super::shared::{Assessment, FinishedReconcile, Shared};

/// Changes come in bursts, and an editor may take a moment to put its file in place.
const DEBOUNCE: Duration = Duration::from_secs(2);
/// A reconcile that shows no progress for this long makes the node unhealthy.
const STUCK_AFTER: Duration = Duration::from_secs(60);
/// And is then killed. This is longer than the wait for a command that does nothing, whose own error
/// says more.
const KILL_AFTER: Duration = Duration::from_secs(6 * 60);

/// Returns when the daemon has to restart.
pub async fn run<R: Reconcile>(shared: &Shared, start: impl Fn(Option<NodeSnapshot>) -> Result<R>) {
    let mut supervisor = Supervisor { shared, health: None };
    let mut changes = shared.changes.subscribe();
    let mut delays = Delays::default();
    loop {
        shared.supervisor_progress.mark();
        changes.mark_unchanged();
        let began = Instant::now();
        let snapshot = shared.node.borrow().clone();
        let delay = match async { supervisor.follow(start(snapshot)?).await }.await {
            Ok(report) if report.restart => return,
            Ok(report) => {
                let delay = next_delay(&report, &mut delays);
                supervisor.finish(report, began.elapsed());
                delay
            }
            Err(problem) => {
                supervisor.health = Some(supervisor.publish_failure(problem));
                delays.longer()
            }
        };
        shared.supervisor_progress.mark();
        if timeout(delay, changes.changed()).await.is_ok() {
            sleep(DEBOUNCE).await;
        }
    }
}

fn next_delay(report: &RepairReport, delays: &mut Delays) -> Duration {
    let health = &report.health;
    // Expired credentials or a lost hub come right with no file changing, and often within seconds.
    let only_a_check_fails =
        !health.healthy && health.problems.is_empty() && health.drift.is_empty();
    let delay = if health.state != State::Joined || only_a_check_fails {
        delays.longer()
    } else {
        delays.reset();
        MAX_DELAY
    };
    let until_due = report.due.map(|due| Duration::try_from(due.duration_since(Timestamp::now())));
    match until_due {
        Some(Ok(until_due)) => delay.min(until_due),
        _ => delay,
    }
}

struct Supervisor<'a> {
    shared: &'a Shared,
    /// What stands unless the running reconcile is stuck.
    health: Option<Health>,
}

impl Supervisor<'_> {
    async fn follow(&mut self, mut reconcile: impl Reconcile) -> Result<RepairReport> {
        loop {
            let message = match timeout(STUCK_AFTER, reconcile.next_message()).await {
                Ok(message) => message?,
                Err(_) => self.wait_while_stuck(&mut reconcile).await?,
            };
            self.shared.supervisor_progress.mark();
            match message {
                Message::Progress => {}
                Message::Assessed(health) => self.publish(health.judged()),
                Message::Finished(report) => return Ok(report),
            }
        }
    }

    async fn wait_while_stuck(&mut self, reconcile: &mut impl Reconcile) -> Result<Message> {
        let before = self.shared.health.borrow().clone();
        self.publish_failure(stuck(format!(
            "it has made no progress for {} s",
            STUCK_AFTER.as_secs()
        )));
        let message = timeout(KILL_AFTER - STUCK_AFTER, reconcile.next_message()).await;
        let message = message.map_err(|_| {
            stuck(format!("it was killed after {} s without progress", KILL_AFTER.as_secs()))
        })??;
        if matches!(message, Message::Progress) && before.is_some() {
            self.shared.health.send_replace(before);
        }
        Ok(message)
    }

    fn finish(&mut self, report: RepairReport, duration: Duration) {
        let RepairReport { health, watched, metrics, totals, .. } = report;
        self.publish(health);
        let finished = FinishedReconcile { at: Timestamp::now(), duration, totals, watched };
        self.shared.last_reconcile.send_replace(Some(finished));
        if let Some(metrics) = metrics {
            self.shared.metrics_address.send_replace(metrics.listen);
        }
    }

    fn publish(&mut self, health: Health) {
        self.health = Some(health.clone());
        let is_from_outage = health.node.is_none() && !health.checked.is_empty();
        self.shared.health.send_replace(Some(Assessment { health, is_from_outage }));
    }

    fn publish_failure(&self, problem: Problem) -> Health {
        let health = self.health.clone().unwrap_or_default().with_daemon_failure(problem);
        let assessment = Assessment { health: health.clone(), is_from_outage: false };
        self.shared.health.send_replace(Some(assessment));
        health
    }
}

fn stuck(cause: String) -> Problem {
    Problem::new(
        "a reconcile of the daemon is stuck",
        cause,
        "`systemctl status nodegraft` and its log show what it waits for, which may be another nodegraft command.",
    )
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::collections::VecDeque;

    use model::health::{DAEMON_CHECK, Finding, Outcome};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Sends each message after its delay, and then hangs.
    struct Scripted<'a> {
        messages: VecDeque<(Instant, Result<Message>)>,
        ended: &'a Cell<usize>,
    }

    impl Reconcile for Scripted<'_> {
        async fn next_message(&mut self) -> Result<Message> {
            let Some((at, _)) = self.messages.front() else { return std::future::pending().await };
            tokio::time::sleep_until(*at).await;
            self.messages.pop_front().unwrap().1
        }
    }

    impl Drop for Scripted<'_> {
        fn drop(&mut self) {
            self.ended.set(self.ended.get() + 1);
        }
    }

    type Script = Vec<(Duration, Result<Message>)>;

    #[derive(Default)]
    struct Daemon {
        shared: Shared,
        ended: Cell<usize>,
    }

    impl Daemon {
        /// Reconciles after the scripted ones find the node healthy at once.
        async fn run(&self, scripts: Vec<Script>, test: impl Future<Output = ()>) {
            let scripts = RefCell::new(VecDeque::from(scripts));
            let start = |_| {
                let script = scripts.borrow_mut().pop_front().unwrap_or_else(at_once);
                let timed =
                    script.into_iter().map(|(after, message)| (Instant::now() + after, message));
                Ok(Scripted { messages: timed.collect(), ended: &self.ended })
            };
            tokio::select! {
                () = run(&self.shared, start) => panic!("it has asked for a restart"),
                () = test => {}
            }
        }

        fn health(&self) -> Health {
            self.shared.health.borrow().clone().unwrap().health
        }

        fn has_daemon_failure(&self) -> bool {
            self.health().findings().problem_of(DAEMON_CHECK).is_some() && !self.health().healthy
        }
    }

    fn joined(checked: Vec<Finding>) -> Health {
        Health { state: State::Joined, checked, ..Health::default() }.judged()
    }

    fn finished(health: Health) -> Result<Message> {
        Ok(Message::Finished(RepairReport { health, ..RepairReport::default() }))
    }

    fn at_once() -> Script {
        vec![(Duration::ZERO, finished(joined(Vec::new())))]
    }

    fn without_credentials() -> Health {
        joined(vec![Finding::new("credentials", Outcome::Fail(Problem::new("a", "b", "c")))])
    }

    #[tokio::test(start_paused = true)]
    async fn a_reconcile_that_hangs_is_unhealthy_and_then_replaced() {
        let daemon = Daemon::default();
        let test = async {
            sleep(MAX_DELAY + STUCK_AFTER - SECOND).await;
            assert!(daemon.health().healthy);
            sleep(2 * SECOND).await;
            assert!(daemon.has_daemon_failure());

            sleep(KILL_AFTER - STUCK_AFTER - 2 * SECOND).await;
            assert_eq!(daemon.ended.get(), 1);
            assert!(daemon.shared.supervisor_progress.is_recent());
            sleep(4 * SECOND).await;
            assert_eq!(daemon.ended.get(), 3);
            assert!(daemon.health().healthy);
        };
        daemon.run(vec![at_once(), Vec::new()], test).await;
    }

    #[tokio::test(start_paused = true)]
    async fn hours_of_progress_are_neither_unhealthy_nor_cut_short() {
        let daemon = Daemon::default();
        let drain = (1..=240).map(|step| (step * 30 * SECOND, Ok(Message::Progress))).collect();
        let test = async {
            for _ in 0..120 {
                sleep(60 * SECOND).await;
                assert!(daemon.health().healthy && daemon.shared.supervisor_progress.is_recent());
                assert_eq!(daemon.ended.get(), 1);
            }
        };
        daemon.run(vec![at_once(), drain], test).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_reconcile_recovers_with_progress_and_publishes_what_it_finds() {
        let daemon = Daemon::default();
        let slow = vec![
            (100 * SECOND, Ok(Message::Progress)),
            (120 * SECOND, Ok(Message::Assessed(without_credentials()))),
        ];
        let test = async {
            sleep(MAX_DELAY + 90 * SECOND).await;
            assert!(daemon.has_daemon_failure());
            sleep(20 * SECOND).await;
            assert!(daemon.health().healthy);
            sleep(20 * SECOND).await;
            assert!(daemon.health().findings().problem_of("credentials").is_some());
        };
        daemon.run(vec![at_once(), slow], test).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_crash_stands_until_a_reconcile_finishes() {
        let daemon = Daemon::default();
        let crash = vec![(Duration::ZERO, Err(Problem::new("a", "b", "c")))];
        let slow =
            vec![(30 * SECOND, Ok(Message::Progress)), (50 * SECOND, finished(joined(Vec::new())))];
        let test = async {
            sleep(40 * SECOND).await;
            assert!(daemon.has_daemon_failure());
            assert!(daemon.shared.last_reconcile.borrow().is_none());
            sleep(20 * SECOND).await;
            assert!(daemon.health().healthy);
        };
        daemon.run(vec![crash, slow], test).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_check_that_fails_after_a_restart_is_soon_run_again() {
        let daemon = Daemon::default();
        let test = async {
            sleep(2 * SECOND).await;
            assert!(daemon.health().healthy);
        };
        daemon.run(vec![vec![(Duration::ZERO, finished(without_credentials()))]], test).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_changes_makes_one_reconcile() {
        let daemon = Daemon::default();
        let test = async {
            for _ in 0..10 {
                sleep(SECOND / 10).await;
                daemon.shared.request_reconcile();
            }
            sleep(10 * SECOND).await;
            assert_eq!(daemon.ended.get(), 2);
        };
        daemon.run(Vec::new(), test).await;
    }
}
