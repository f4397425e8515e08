//! The self-test as the last gate of a change.

use std::time::Duration;

use model::self_test::SelfTestBaseline;
use model::{Problem, Result};
use tokio::time::{Instant, sleep};

use super::platform::{Node, Platform};

/// How long a check may stay worse. After a restart, the tunnel may need a moment more than kubelet.
pub const AFTER_RESTART: Duration = Duration::from_secs(20);
/// After a boot, kube-proxy's pod counts as running well before a slow machine has its rules.
pub const AFTER_BOOT: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_secs(2);

pub trait SelfTestSteps: Platform {
    /// It finds nothing where it is switched off.
    async fn self_test(&self, node: &Node<Self>) -> Result<SelfTestRun>;
}

#[derive(Default)]
pub struct SelfTestRun {
    pub findings: Vec<model::health::Finding>,
    /// A part has waited for something that is still starting, such as kube-proxy.
    pub may_change: bool,
}

pub async fn baseline<P: SelfTestSteps>(platform: &P, node: &Node<P>) -> Result<SelfTestBaseline> {
    Ok(SelfTestBaseline::of(&platform.self_test(node).await?.findings))
}

/// Succeeds once the node does as well as `before`.
pub async fn pass<P: SelfTestSteps>(
    platform: &P,
    node: &Node<P>,
    before: &SelfTestBaseline,
    patience: Duration,
    limit: Duration,
) -> Result<()> {
    let began = Instant::now();
    let mut failing_since = None;
    loop {
        let run = platform.self_test(node).await?;
        if let Some(problem) = before.regression(&run.findings) {
            if failing_since.get_or_insert_with(Instant::now).elapsed() >= patience.min(limit) {
                return Err(problem.during("the self-test fails"));
            }
        } else {
            let skipped = if run.may_change { before.skipped(&run.findings) } else { None };
            let Some((check, reason)) = skipped else {
                return Ok(());
            };
            if began.elapsed() >= limit {
                let what = format!("the self-test cannot make its check {check}");
                return Err(Problem::new(what, reason, "Run `nodegraft debug`."));
            }
        }
        host::progress::while_waiting(sleep(PAUSE)).await;
    }
}
