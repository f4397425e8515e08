//! A cluster's hubs, as an administrator finds and checks them through their records.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cluster::admin::Admin;
use cluster::overlay_peers::Records;
use cluster::overlay_peers::check_request::CheckRequest;
use model::health::{Check, Verdict};
use model::{Problem, Result};
use serde::Serialize;
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Serialize)]
pub struct HubReport {
    pub name: String,
    pub advertise: Option<String>,
    /// `None` if it did not answer in time.
    #[serde(rename = "checks")]
    pub findings: Option<Vec<Check>>,
    /// How many nodes are connected to it.
    pub connected: Option<usize>,
}

impl HubReport {
    /// Its findings, or its silence as a failed check.
    pub fn checks(&self) -> Vec<Check> {
        self.findings.clone().unwrap_or_else(|| vec![Check::new("answer", Err(self.silence()))])
    }

    /// The checks that failed, or its silence.
    pub fn problems(&self) -> Vec<Problem> {
        let Some(checks) = &self.findings else { return vec![self.silence()] };
        let failed = checks.iter().filter(|check| check.result == Verdict::Fail);
        let problem = |check: &Check| {
            let what = format!("{} fails the check {}", self.name, check.name);
            Problem::new(what, &check.detail, check.fix.clone().unwrap_or_default())
        };
        failed.map(problem).collect()
    }

    fn silence(&self) -> Problem {
        let name = &self.name;
        Problem::new(
            format!("{name} did not answer"),
            "it is stopped, it cannot reach the cluster, or it runs nodegraft 0.1, which never answers",
            format!(
                "Run `nodegraft hub check` on its machine. If it is gone for good, run `nodegraft hub revoke {name}`."
            ),
        )
    }
}

/// Where nodes dial the hubs, as `host:port`. A hub without `advertise` is left out.
pub async fn addresses(admin: &Admin) -> Result<Vec<String>> {
    let records = Records::new(admin.client.clone());
    let hubs = net::retrying(|| records.hubs()).await?;
    let unique = BTreeSet::from_iter(hubs.into_values().filter_map(|hub| hub.spec.advertise));
    Ok(Vec::from_iter(unique))
}

/// Has each hub that has a record run its checks now. It ends as soon as all have answered, and so at
/// once if there is none.
pub async fn check(admin: &Admin, patience: Duration) -> Result<Vec<HubReport>> {
    let records = Records::new(admin.client.clone());
    let began = Instant::now();
    let mut requests = BTreeMap::<String, CheckRequest>::new();
    loop {
        let mut reports = Vec::new();
        for (name, hub) in net::retrying(|| records.hubs()).await? {
            let request = requests.get(&name).filter(|request| request.is_in(&hub));
            let answer = request.and_then(|request| request.answer_in(&hub));
            let (findings, connected) =
                answer.map(|answer| (answer.checks, answer.connected)).unzip();
            if request.is_none() {
                match CheckRequest::send(&records, &hub).await {
                    Ok(request) => drop(requests.insert(name.clone(), request)),
                    Err(problem) if problem.is_transient() && began.elapsed() < patience => {}
                    Err(problem) => return Err(problem),
                }
            }
            reports.push(HubReport { name, advertise: hub.spec.advertise, findings, connected });
        }
        if reports.iter().all(|report| report.findings.is_some()) || began.elapsed() >= patience {
            return Ok(reports);
        }
        sleep(POLL_INTERVAL).await;
    }
}
