//! `policy explain` and `policy status`.

use firewall::control::{self, Denial, HubLink, PodStatus, Status};
use fleet::policy::Explanation;
use netpol::Name;
use netpol::explain::Decision;
use netpol::policy::Direction;

use crate::cli::PolicyCommand;
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, row};

pub async fn run(command: PolicyCommand) -> Result<(), Failure> {
    match command {
        PolicyCommand::Status(printing) => {
            host::accounts::require_root("policy status")?;
            Ok(output::report(&control::status().await?, printing.output_format)?)
        }
        PolicyCommand::Explain { source, destination, cluster, printing } => {
            let admin = cluster.choice().admin(&host::proxy::saved()).await?;
            let explanation = fleet::policy::explain(&admin, &source, &destination).await?;
            output::report(&explanation, printing.output_format)?;
            if explanation.allowed { Ok(()) } else { Err(Failure::Reported) }
        }
    }
}

fn listed(names: &[Name]) -> String {
    Vec::from_iter(names.iter().map(Name::to_string)).join(", ")
}

fn reason(decision: &Decision, party: &str) -> String {
    match (&decision.isolated_by[..], &decision.allowed_by[..]) {
        _ if decision.is_closed_by_default => {
            format!(
                "denied, because no policy selects {party}, and its node's class is DefaultDeny"
            )
        }
        ([], _) => format!("allowed, because no policy isolates {party}"),
        (isolating, []) => {
            format!(
                "denied, because {party} is isolated by {}, and no rule there allows it",
                listed(isolating)
            )
        }
        (_, allowing) => format!("allowed by {}", listed(allowing)),
    }
}

impl Report for Explanation {
    fn lines(&self) -> Vec<String> {
        let Self { source, destination, protocol, port, .. } = self;
        let verdict = if self.allowed { "Allowed" } else { "Denied" };
        let mut lines =
            vec![format!("{verdict}: {source} to {destination}, {protocol} port {port}.")];
        match &self.exemption {
            Some(exemption) => lines.push(format!("No policy applies, because {exemption}.")),
            None => lines.extend([
                format!("Egress: {}.", reason(&self.egress, source)),
                format!("Ingress: {}.", reason(&self.ingress, destination)),
            ]),
        }
        lines.extend(self.notes.iter().cloned());
        lines
    }
}

fn pod_row(pod: &PodStatus, default_deny: bool) -> Vec<String> {
    let isolation = |direction| match pod.isolated_by.get(&direction).map(Vec::as_slice) {
        None => "open".into(),
        Some([]) if default_deny => "closed until a policy selects it".into(),
        Some([]) => "closed until a hub has judged it".into(),
        Some(policies) => listed(policies),
    };
    row([&pod.name, &pod.address, &isolation(Direction::Ingress), &isolation(Direction::Egress)])
}

fn denial_row(Denial { last_seen, packets, flow }: &Denial) -> Vec<String> {
    row([
        &format!("{last_seen:.0}"),
        &or_dash(flow.pod.as_ref()),
        &flow.direction,
        &flow.source,
        &flow.called(),
        packets,
    ])
}

impl Report for Status {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![match &self.hub {
            HubLink::Following { address } => format!("The rules come from the hub {address}."),
            HubLink::Unneeded => "Policies are the job of this node's CNI.".into(),
            HubLink::Connecting => "The node is connecting to a hub.".into(),
            HubLink::Failed(problem) if self.rules_are_lost => {
                format!(
                    "The saved rules are damaged and every pod is closed, while {}",
                    problem.one_line()
                )
            }
            HubLink::Failed(problem) if self.has_rules => {
                format!("The last rules hold, because {}", problem.one_line())
            }
            HubLink::Failed(problem) => {
                format!("The node has no rules, because {}", problem.one_line())
            }
        }];
        lines.extend(self.failure.iter().map(|problem| format!("Error: {}", problem.one_line())));

        let isolated = self.pods.iter().filter(|pod| !pod.isolated_by.is_empty());
        let mut rows = Vec::from_iter(isolated.map(|pod| pod_row(pod, self.default_deny)));
        lines.push(format!("{} of its {} pods are isolated.", rows.len(), self.pods.len()));
        if !rows.is_empty() {
            rows.insert(0, row([&"POD", &"ADDRESS", &"INGRESS", &"EGRESS"]));
            lines.extend([String::new(), output::table(&rows)]);
        }
        lines.push(String::new());
        lines
    }

    fn rows(&self) -> Vec<Vec<String>> {
        if self.denials.is_empty() {
            return Vec::new();
        }
        let heading = row([&"LAST DENIED", &"POD", &"DIRECTION", &"FROM", &"TO", &"PACKETS"]);
        [heading].into_iter().chain(self.denials.iter().map(denial_row)).collect()
    }
}
