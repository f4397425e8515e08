//! The waits for the GPUs.

use std::path::Path;
use std::time::Duration;

use cluster::{Node, NodeClient};
use model::nvidia::inventory::Plugin;
use model::nvidia::{self, NvidiaFacts};
use model::{Problem, Result, paths};
use tokio::time::{sleep, timeout};

const WITHOUT_GPUS: &str = "the node has joined without its GPUs";

/// Gives the Node once it offers GPUs, or `None` if it is not going to for a known, harmless reason.
pub async fn await_offer(
    api: &NodeClient,
    found: &NvidiaFacts,
    limit: Duration,
) -> Result<Option<Node>> {
    let findings = nvidia::findings(found);
    if let Some(outage) = findings.outage {
        return Err(outage.during(WITHOUT_GPUS));
    }
    for problem in findings.problems().chain(findings.warnings.clone()) {
        tracing::warn!("{}", problem.one_line());
    }
    let offers = found.inventory.as_ref().is_some_and(|all| {
        matches!(all.plugin, Plugin::Waiting | Plugin::Serving)
            && all.gpus.iter().any(|gpu| all.is_usable(gpu))
    });
    if findings.reboot.is_some() || !offers {
        return Ok(None);
    }
    let has_any = |node: &Node| node.allocatable.get(nvidia::RESOURCE).is_some_and(|n| n != "0");
    timeout(limit, api.watch(|news| news.is_ok_and(has_any))).await.map(Some).map_err(|_| {
        Problem::new(
            format!("the node does not offer {} after {} s", nvidia::RESOURCE, limit.as_secs()),
            "kubelet has not reported the GPUs that the device plugin has found",
            "See `journalctl -u nodegraft-gpu -u kubelet`.",
        )
    })
}

/// kubelet fails for good each GPU pod that it sees before the plugin has registered. It sees no
/// pod without its token, so the token waits.
pub async fn await_gpu_plugin() {
    let caller =
        || std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id()));
    if is_waiting() && caller().is_ok_and(|binary| binary == Path::new(paths::KUBELET)) {
        until_gpu_plugin_has_registered().await;
    }
}

fn is_waiting() -> bool {
    host::nvidia::inventory().is_some_and(|all| all.plugin == Plugin::Waiting)
}

async fn until_gpu_plugin_has_registered() {
    let registered = async {
        while is_waiting() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    let _ = timeout(Duration::from_secs(30), registered).await;
}
