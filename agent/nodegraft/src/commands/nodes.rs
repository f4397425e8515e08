//! `nodes`.

use fleet::nodes::{self, NodeDetails, NodeList, NodeStatus, NodeSummary};

use crate::cli::Nodes;
use crate::failure::Failure;
use crate::output::{self, Report, check_rows, or_dash, path_label, row, table};

/// In characters. `nodes NAME` and `-o json` have the whole text.
const MAX_CELL: usize = 100;

pub async fn run(Nodes { name, selector, cluster, printing }: Nodes) -> Result<(), Failure> {
    let admin = cluster.choice().admin(&crate::platform::proxy()).await?;
    let list = match name {
        Some(name) => nodes::describe(&admin, name.trim()).await?,
        None => nodes::list(&admin, selector.as_deref().unwrap_or_default()).await?,
    };
    if list.nodes.is_empty() {
        tracing::info!("found no Node that nodegraft runs on");
    }
    Ok(output::report(&list, printing.output_format)?)
}

const COLUMNS: [&str; 12] = [
    "NAME", "HOSTNAME", "ZONE", "STATUS", "HEALTHY", "KUBELET", "AGENT", "NAT", "RELAYED",
    "REBOOT", "ROLLOUT", "PROBLEM",
];

fn cells(node: &NodeSummary) -> [String; COLUMNS.len()] {
    let yes_or_no = |yes| if yes { "yes" } else { "no" };
    let is_known = node.status != NodeStatus::Unknown;
    [
        node.name.clone(),
        or_dash(node.hostname.as_ref()),
        or_dash(node.zone.as_ref()),
        node.status.to_string(),
        if is_known { yes_or_no(node.healthy) } else { "unknown" }.into(),
        or_dash(node.kubelet),
        or_dash(node.agent.as_ref()),
        or_dash(node.nat.as_ref()),
        or_dash(node.relayed_peers),
        or_dash(node.reboot_needed.map(|needed| if needed { "needed" } else { "no" })),
        or_dash(node.rollout.as_ref().map(|rollout| &rollout.phase)),
        or_dash(node.problem.as_ref()),
    ]
}

fn clipped(cell: String) -> String {
    match cell.char_indices().nth(MAX_CELL) {
        Some((end, _)) => format!("{}...", &cell[..end]),
        None => cell,
    }
}

fn description(node: &NodeSummary, details: &NodeDetails) -> Vec<String> {
    let titles = COLUMNS.into_iter();
    let mut facts: Vec<_> =
        titles.zip(cells(node)).map(|(title, cell)| row([&title, &cell])).collect();
    facts.push(row([&"LAST SEEN", &or_dash(node.last_seen.map(|time| format!("{time:.0}")))]));
    let mut lines = vec![table(&facts), String::new()];
    if node.status == NodeStatus::Unknown {
        lines.push("This is what the node last reported, and may be out of date.".into());
    }
    if let Some(rollout) = node.rollout.as_ref().filter(|rollout| !rollout.message.is_empty()) {
        lines.push(format!("Rollout: {}: {}", rollout.phase, rollout.message));
    }
    lines.extend(details.reboot_reasons.iter().map(|reason| format!("Reboot needed: {reason}")));
    if details.findings.is_empty() {
        lines.push("It reports no problem and no warning.".into());
    } else {
        lines.push(table(&check_rows(&details.findings)));
    }
    if details.omitted_findings > 0 {
        lines.push(format!("`nodegraft status` on it shows {} more.", details.omitted_findings));
    }
    if !details.peers.is_empty() {
        let peers = details.peers.iter().map(|peer| {
            let path = path_label(&peer.path, peer.relay_protocol.as_deref());
            row([&peer.name, &or_dash(peer.hostname.as_ref()), &path, &peer.reason])
        });
        let titles = row([&"PEER", &"HOSTNAME", &"PATH", &"WHY"]);
        lines.extend([String::new(), table(&Vec::from_iter([titles].into_iter().chain(peers)))]);
    }
    if details.peers_are_partial {
        lines.push("`nodegraft overlay status` on it shows its other peers.".into());
    }
    lines
}

impl Report for NodeList {
    fn lines(&self) -> Vec<String> {
        match &self.nodes[..] {
            [node @ NodeSummary { details: Some(details), .. }] => description(node, details),
            nodes => {
                let rows = nodes.iter().map(|node| cells(node).map(clipped).into());
                vec![table(&Vec::from_iter(
                    [COLUMNS.map(Into::into).into()].into_iter().chain(rows),
                ))]
            }
        }
    }
}
