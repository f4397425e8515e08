//! kubelet's serving certificate, which `kubectl logs` and `exec` depend on.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use host::{certificates, progress};
use jiff::{SignedDuration, Timestamp};
use model::cluster::Cluster;
use model::config::Kubelet;
use model::health::{Outcome, Verdict};
use model::{Problem, paths};
use tokio::time::{sleep, timeout};

const FIX: &str = "Look for this node's CSR in `kubectl get csr`. EKS approves it only for an address in the remote node networks.";

/// `address` is the Node's.
pub fn inspect(cluster: &Cluster, kubelet: &Kubelet, address: Option<IpAddr>) -> Outcome {
    let stated = kubelet.setting("rotate-server-certificates", "serverTLSBootstrap");
    let by_default = cluster.kubeadm.as_ref().is_none_or(|kubeadm| kubeadm.server_tls_bootstrap);
    if !stated.map_or(by_default, |stated| stated != "false") {
        return Outcome::skip("the cluster signs no serving certificates");
    }
    let Some(address) = address else { return Outcome::skip("the Node has no address yet") };
    let stated = kubelet.flag("cert-dir");
    let path = stated.map_or(paths::SERVING_CERTIFICATE.into(), |directory| {
        Path::new(directory).join("kubelet-server-current.pem")
    });
    match certificates::verify_server(&path, &cluster.connection.ca, address, FIX) {
        Ok(()) => {
            judge(certificates::first_expiry(&path).unwrap_or(Timestamp::MAX), Timestamp::now())
        }
        Err(problem) => Outcome::Fail(problem),
    }
}

/// Pods run without it, and its approval is not the machine's to give.
pub fn as_warning(outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Fail(problem) => {
            Outcome::Warn(problem.during("`kubectl logs` and `exec` do not work on this node"))
        }
        other => other,
    }
}

/// Returns once it is there, or with a warning after the `limit`.
pub async fn wait(
    cluster: &Cluster,
    kubelet: &Kubelet,
    address: Option<IpAddr>,
    limit: Duration,
) -> Outcome {
    let arrival = async {
        while inspect(cluster, kubelet, address).verdict() == Verdict::Fail {
            sleep(Duration::from_millis(25)).await;
        }
    };
    let _ = progress::while_waiting(timeout(limit, arrival)).await;
    as_warning(inspect(cluster, kubelet, address))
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
