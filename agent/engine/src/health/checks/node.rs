//! Whether the cluster has the Node, and counts it as Ready.

use cluster::Readiness;
use model::health::Outcome;
use model::{Problem, paths, self_test};

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    vec![match &view.readiness {
        Err(problem) => {
            Outcome::Fail(problem.clone().during("cannot ask the cluster about this node"))
        }
        _ if view.has_repaired => Outcome::skip("the Node has not been seen since the repair"),
        Ok(None) => Outcome::Fail(Problem::new(
            "the cluster has no Node for this machine",
            "kubelet has not registered it",
            "Run `nodegraft repair`, which has kubelet register it.",
        )),
        Ok(Some(seen)) => readiness(seen, view.has_cni_config),
    }]
}

/// A Node that lacks only a pod network, which nobody has begun to set up, is a warning.
pub fn readiness(readiness: &Readiness, has_cni_config: bool) -> Outcome {
    let not_ready = |cause: &str, fix: &str| Problem::new("the node is not Ready", cause, fix);
    match readiness {
        Readiness::Ready => Outcome::pass("the Node is Ready"),
        Readiness::LacksNetwork if !has_cni_config => {
            let fix = format!("Install a CNI, such as Cilium. {}", self_test::INSTALL_CNI);
            Outcome::Warn(not_ready("it has no pod network", &fix))
        }
        Readiness::LacksNetwork => Outcome::Fail(not_ready(
            &format!("the pod network in {} does not work", paths::CNI_CONFIG_DIR),
            "Check the CNI's configuration and its pods.",
        )),
        Readiness::NotReady(why) => {
            Outcome::Fail(not_ready(why, "See `journalctl -u kubelet`, and run `nodegraft debug`."))
        }
    }
}
