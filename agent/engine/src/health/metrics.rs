//! Turns findings into metrics.

use host::metrics::Exposition;
use model::health::Findings;

pub fn expose(findings: &Findings, metrics: &mut Exposition) {
    let healthy = u32::from(findings.is_healthy());
    metrics.gauge("healthy", "Whether the node has no problem and no drift", healthy);
    metrics.gauge(
        "drift",
        "Resources that differ from the desired state",
        findings.drift().count(),
    );
    metrics.gauge("problems", "Problems that need attention", findings.problems().count());
}
