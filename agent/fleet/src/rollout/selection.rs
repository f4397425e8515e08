//! Which Nodes a command means.

use cluster::admin::Admin;
use cluster::{Node, node_names};
use model::{Problem, Result};

#[derive(Clone, Copy)]
pub enum Selection<'a> {
    Labels(&'a str),
    /// Each is a Node's name or its host name.
    Names(&'a [String]),
}

impl Selection<'_> {
    /// At least one, in the order of their names. `verb` is what the command does to them.
    pub(super) async fn nodes(self, admin: &Admin, verb: &str) -> Result<Vec<Node>> {
        let nodes = match self {
            Self::Labels(selector) => admin.nodes(selector).await?,
            Self::Names(names) => pick(admin.nodes("").await?, names, verb)?,
        };
        if nodes.is_empty() {
            let fix = "Check them with `kubectl get nodes --show-labels`.";
            return Err(self.refusal(verb, "no Node has those labels", fix));
        }
        Ok(nodes)
    }

    /// Refuses Nodes that some other software has joined, since the selection is then a mistake.
    pub(super) fn check_are_ours(self, nodes: &[Node], verb: &str) -> Result<()> {
        let foreign = nodes.iter().filter(|node| node.reporting && node.condition.is_none());
        let names: Vec<_> = foreign.map(|node| &node.name).collect();
        if names.is_empty() {
            return Ok(());
        }
        let cause = format!(
            "nodegraft's daemon has never reported from {}",
            model::workload::names(&names)
        );
        let argument = if matches!(self, Self::Labels(_)) { "selector" } else { "command" };
        Err(self.refusal(verb, &cause, &format!("Leave those out of the {argument}.")))
    }

    fn refusal(self, verb: &str, cause: &str, fix: &str) -> Problem {
        let which = match self {
            Self::Labels(selector) => format!("the nodes with {selector}"),
            Self::Names(names) => names.join(", "),
        };
        Problem::new(format!("cannot {verb} {which}"), cause, fix)
    }
}

fn pick(mut nodes: Vec<Node>, names: &[String], verb: &str) -> Result<Vec<Node>> {
    let mut picked = Vec::new();
    for given in names {
        let node = node_names::find(&nodes, given)?.ok_or_else(|| {
            Problem::new(
                format!("cannot {verb} the node {given:?}"),
                "no Node has that name or host name",
                node_names::LIST_NAMES,
            )
        })?;
        if node.name != *given {
            tracing::info!("{given} is the Node {}", node.name);
        }
        picked.push(node.name.clone());
    }
    nodes.retain(|node| picked.contains(&node.name));
    Ok(nodes)
}
