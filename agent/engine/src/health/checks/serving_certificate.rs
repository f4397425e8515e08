//! kubelet's serving certificate, which `kubectl logs` and `exec` depend on.

use std::path::Path;

use host::certificates;
use jiff::{SignedDuration, Timestamp};
use model::health::Outcome;
use model::{Problem, paths};

use crate::health::debug_context::{DebugContext, Probed};

const FIX: &str = "Look for this node's CSR in `kubectl get csr`. EKS approves it only for an address in the remote node networks.";

pub async fn probe(context: &DebugContext) -> Probed {
    let cluster = &context.access().await?.cluster;
    if cluster.kubeadm.as_ref().is_some_and(|settings| !settings.server_tls_bootstrap) {
        return Ok(Outcome::skip("the cluster signs no serving certificates"));
    }
    let Some(address) = context.node_address().await else {
        return Ok(Outcome::skip("the Node has no address yet"));
    };
    let path = Path::new(paths::SERVING_CERTIFICATE);
    certificates::verify_server(path, &cluster.connection.ca, address, FIX)
        .map_err(Outcome::Fail)?;
    Ok(judge(certificates::first_expiry(path).unwrap_or(Timestamp::MAX), Timestamp::now()))
}

fn judge(until: Timestamp, now: Timestamp) -> Outcome {
    if until.duration_since(now) >= SignedDuration::from_mins(10) {
        return Outcome::pass(format!("it is the cluster's, and valid until {until}"));
    }
    let cause = format!("it expires at {until}");
    Outcome::Fail(Problem::new("kubelet's certificate has not been renewed", cause, FIX))
}

#[test]
fn the_last_ten_minutes_fail() {
    use model::health::Verdict::{Fail, Pass};
    let now = Timestamp::UNIX_EPOCH;
    let verdicts = [10, 9].map(|left| judge(now + SignedDuration::from_mins(left), now).verdict());
    assert_eq!(verdicts, [Pass, Fail]);
}
