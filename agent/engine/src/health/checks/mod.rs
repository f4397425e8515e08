//! The health checks. To add one, write its file and list it in [`CHECKS`].

mod access_entry;
mod api_addresses;
mod autonomy;
mod certificate;
mod clock;
mod credentials;
mod daemon;
mod dns;
mod endpoints;
mod firewall;
mod gpus;
mod identity;
mod limits;
mod mtu;
mod network_policy;
pub(crate) mod node;
mod node_class;
mod node_ip;
mod ntp;
mod overlay;
mod pod_holding;
mod preflight;
mod proxy;
mod registries;
mod self_test;
mod serving_certificate;
mod swap;
mod upgrade;
mod version_skew;
mod zone;

use cluster::Readiness;
use futures::future::{LocalBoxFuture, join_all};
use model::health::{
    Check, DAEMON_CHECK, DRIFT_CHECK, Finding, Findings, Health, NODE_CHECK, Outcome, REPAIR_CHECK,
    State, Verdict,
};
use model::self_test::{
    CLUSTER_DNS, CONTAINER, POD_CLUSTER_DNS, POD_DEFAULT_DNS, POD_NETWORK, POD_SERVICES,
    RESOLV_CONF, SERVICES,
};

use self::Cadence::{DebugOnly, EveryReconcile};
use super::debug_context::{DebugContext, Probed};
use super::view::NodeView;

pub const API_ADDRESSES_CHECK: &str = "api-addresses";
pub const CERTIFICATE_CHECK: &str = "certificate";
pub const SERVING_CERTIFICATE_CHECK: &str = "serving-certificate";

enum Cadence {
    /// A pure function, whose findings reach every output.
    EveryReconcile(fn(&NodeView) -> Vec<Outcome>),
    /// For what is too costly for that, or depends on the caller's environment.
    DebugOnly(fn(&DebugContext) -> LocalBoxFuture<'_, Probed>),
}

/// By ID, in the order of `debug`. An ID may have a part at each cadence.
const CHECKS: &[(&str, Cadence)] = &[
    ("preflight", DebugOnly(|context| Box::pin(preflight::probe(context)))),
    ("swap", DebugOnly(|context| Box::pin(swap::probe(context)))),
    ("limits", DebugOnly(|_| Box::pin(limits::probe()))),
    ("proxy", DebugOnly(|context| Box::pin(proxy::probe(context)))),
    ("ntp", DebugOnly(|_| Box::pin(ntp::probe()))),
    ("dns", DebugOnly(|context| Box::pin(dns::probe(context)))),
    ("endpoints", DebugOnly(|context| Box::pin(endpoints::probe(context)))),
    ("clock", DebugOnly(|context| Box::pin(clock::probe(context)))),
    (CERTIFICATE_CHECK, EveryReconcile(certificate::judge)),
    (CERTIFICATE_CHECK, DebugOnly(|context| Box::pin(certificate::probe(context)))),
    ("credentials", EveryReconcile(credentials::judge)),
    ("identity", DebugOnly(|context| Box::pin(identity::probe(context)))),
    ("access-entry", DebugOnly(|context| Box::pin(access_entry::probe(context)))),
    (API_ADDRESSES_CHECK, DebugOnly(|context| Box::pin(api_addresses::probe(context)))),
    ("version-skew", DebugOnly(|context| Box::pin(version_skew::probe(context)))),
    ("node-ip", DebugOnly(|context| Box::pin(node_ip::probe(context)))),
    ("mtu", DebugOnly(|context| Box::pin(mtu::probe(context)))),
    ("overlay", EveryReconcile(overlay::judge)),
    ("overlay", DebugOnly(|context| Box::pin(overlay::probe(context)))),
    ("network-policy", EveryReconcile(network_policy::judge)),
    ("firewall", EveryReconcile(firewall::judge)),
    ("node-class", EveryReconcile(node_class::judge)),
    ("autonomy", EveryReconcile(autonomy::judge)),
    ("registries", EveryReconcile(registries::judge)),
    ("pod-holding", DebugOnly(|context| Box::pin(pod_holding::probe(context)))),
    ("zone", DebugOnly(|context| Box::pin(zone::probe(context)))),
    ("gpus", EveryReconcile(gpus::judge)),
    (NODE_CHECK, EveryReconcile(node::judge)),
    (CONTAINER, EveryReconcile(|view| self_test::judge(view, CONTAINER))),
    (RESOLV_CONF, EveryReconcile(|view| self_test::judge(view, RESOLV_CONF))),
    (SERVICES, EveryReconcile(|view| self_test::judge(view, SERVICES))),
    (CLUSTER_DNS, EveryReconcile(|view| self_test::judge(view, CLUSTER_DNS))),
    (POD_NETWORK, EveryReconcile(|view| self_test::judge(view, POD_NETWORK))),
    (POD_SERVICES, EveryReconcile(|view| self_test::judge(view, POD_SERVICES))),
    (POD_CLUSTER_DNS, EveryReconcile(|view| self_test::judge(view, POD_CLUSTER_DNS))),
    (POD_DEFAULT_DNS, EveryReconcile(|view| self_test::judge(view, POD_DEFAULT_DNS))),
    (SERVING_CERTIFICATE_CHECK, EveryReconcile(serving_certificate::judge)),
    (SERVING_CERTIFICATE_CHECK, DebugOnly(|context| Box::pin(serving_certificate::probe(context)))),
    ("upgrade", EveryReconcile(upgrade::judge)),
    (DAEMON_CHECK, EveryReconcile(daemon::judge)),
];

/// Runs the checks of every reconcile, and completes `health` with what they find.
pub fn judge(view: &NodeView, health: &mut Health) {
    health.checked.clear();
    for (id, cadence) in CHECKS {
        if let EveryReconcile(judge) = cadence {
            health.checked.extend(judge(view).into_iter().map(|outcome| Finding::new(id, outcome)));
        }
    }
    // Whatever else is wrong follows from a removal.
    if let Some(retirement) = &view.retirement {
        health.problems = vec![retirement.clone()];
        health.drift.clear();
        for finding in &mut health.checked {
            if finding.outcome.verdict() == Verdict::Fail {
                finding.outcome = Outcome::skip("the node has been removed");
            }
        }
    }
    health.credentials_until = view.credentials_until;
    health.node = match view.readiness {
        Ok(Some(Readiness::Ready)) => Some("Ready".into()),
        Ok(Some(_)) => Some("NotReady".into()),
        Ok(None) => Some("Missing".into()),
        Err(_) => None,
    };
    let inventory = view.nvidia.as_ref().and_then(|nvidia| nvidia.inventory.as_ref());
    health.gpus = inventory.map(|inventory| inventory.gpus.clone()).unwrap_or_default();
}

/// Runs the checks that only `debug` runs, side by side.
pub async fn probe(context: &DebugContext) -> Vec<Finding> {
    let probes = CHECKS.iter().filter_map(|(id, cadence)| match cadence {
        DebugOnly(probe) => Some(async move {
            let (Ok(outcome) | Err(outcome)) = probe(context).await;
            Finding::new(id, outcome)
        }),
        EveryReconcile(_) => None,
    });
    join_all(probes).await
}

/// One line for each check ID, from the findings of a reconcile and of [`probe`].
pub fn debug_lines(health: &Health, probed: Vec<Finding>) -> Vec<Check> {
    // Before a join, `debug` says whether the machine could join.
    let (reconciled, why_not_run) = match health.state {
        State::Absent | State::Installed => (Findings::default(), "the machine has not joined"),
        _ => (health.findings(), "it needs repair to pass"),
    };
    let findings: Findings = reconciled.iter().cloned().chain(probed).collect();
    let mut ids: Vec<_> = CHECKS.iter().map(|(id, _)| *id).collect();
    ids.dedup();
    ids.extend([REPAIR_CHECK, DRIFT_CHECK]);
    let line = |id| findings.line_of(id).unwrap_or_else(|| Check::skipped(id, why_not_run));
    ids.into_iter().map(line).collect()
}
