//! `policy explain`.

use fleet::policy::{Destination, Explanation, Target};
use netpol::Name;
use netpol::explain::Decision;

use crate::cli::{ClusterFlags, OutputFlags};
use crate::failure::Failure;
use crate::output::{self, Report};

pub async fn explain(
    source: &Target,
    destination: &Destination,
    cluster: &ClusterFlags,
    printing: &OutputFlags,
) -> Result<(), Failure> {
    let admin = cluster.choice().admin(&crate::platform::proxy()).await?;
    let explanation = fleet::policy::explain(&admin, source, destination).await?;
    output::report(&explanation, printing.output_format)?;
    if explanation.allowed { Ok(()) } else { Err(Failure::Reported) }
}

pub fn listed(names: &[Name]) -> String {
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
