//! Taints that are configured and have never reached the Node. A node may set its taints only when
//! it registers, so later ones wait for an administrator.

use serde::{Deserialize, Serialize};

use crate::config::Taint;
use crate::plan::Step;
use crate::{Problem, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingTaints {
    taints: Vec<Taint>,
}

/// Agents and controllers take these off once a new node is fit for pods.
fn is_for_startup(taint: &Taint) -> bool {
    const KEYS: [&str; 2] =
        ["karpenter.sh/unregistered", "node.cloudprovider.kubernetes.io/uninitialized"];
    KEYS.contains(&taint.key.as_str())
        || ["/agent-not-ready", "/not-ready"].iter().any(|end| taint.key.ends_with(end))
}

impl PendingTaints {
    pub fn is_empty(&self) -> bool {
        self.taints.is_empty()
    }

    /// The configured taints have changed from `before` to `after`.
    pub fn follow_edit(&mut self, before: &[Taint], after: &[Taint]) {
        let is_pending = |taint: &&Taint| {
            self.taints.contains(taint) || !(before.contains(taint) || is_for_startup(taint))
        };
        self.taints = after.iter().filter(is_pending).cloned().collect();
    }

    /// `None` means that there is no Node, which kubelet then registers with every taint.
    pub fn follow_node(&mut self, on_node: Option<&[Taint]>) {
        self.taints.retain(|taint| on_node.is_some_and(|present| !present.contains(taint)));
    }

    pub fn drift(&self, node_name: &str) -> Vec<Step> {
        let step = |taint: &Taint| Step {
            action: "create".into(),
            kind: "taint".into(),
            name: taint.to_string(),
            reason: format!("only an administrator can: {}", command(node_name, [taint])),
            restarts: None,
        };
        self.taints.iter().map(step).collect()
    }

    pub fn check(&self, node_name: &str) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        Err(Problem::new(
            format!("the Node {node_name} lacks taints that are configured"),
            "a node can set its taints only when it registers; all other settings are in force",
            format!("As an administrator, run `{}`.", command(node_name, &self.taints)),
        ))
    }
}

fn command<'a>(node_name: &str, taints: impl IntoIterator<Item = &'a Taint>) -> String {
    let taints: Vec<_> = taints.into_iter().map(Taint::to_string).collect();
    format!("kubectl taint node {node_name} --overwrite {}", taints.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taints(list: &str) -> Vec<Taint> {
        list.split_whitespace().map(|text| Taint::parse(text).unwrap()).collect()
    }

    fn after_edit(before: &str, after: &str) -> PendingTaints {
        let mut pending = PendingTaints::default();
        pending.follow_edit(&taints(before), &taints(after));
        pending
    }

    #[test]
    fn an_added_or_changed_taint_is_pending_until_the_node_has_had_it() {
        let all = "old:NoSchedule db=2:NoSchedule new:NoExecute";
        let mut pending = after_edit("old:NoSchedule db=1:NoSchedule", all);
        pending.follow_node(Some(&taints("db=1:NoSchedule")));
        let fix = pending.check("n").unwrap_err().fix;
        assert!(fix.contains("`kubectl taint node n --overwrite db=2:NoSchedule new:NoExecute`"));

        pending.follow_edit(&taints(all), &taints(all));
        pending.follow_node(Some(&taints("new:NoExecute")));
        pending.follow_node(Some(&[]));
        assert_eq!(pending.taints, taints("db=2:NoSchedule"));
    }

    #[test]
    fn taking_it_out_again_or_a_new_registration_ends_the_wait() {
        let mut edited = after_edit("", "db:NoSchedule");
        let mut registered = edited.clone();
        edited.follow_edit(&taints("db:NoSchedule"), &[]);
        registered.follow_node(None);
        assert!(edited.is_empty() && registered.is_empty());
    }

    #[test]
    fn a_startup_taint_is_never_pending() {
        assert!(after_edit("", "node.cilium.io/agent-not-ready=true:NoExecute").is_empty());
    }
}
