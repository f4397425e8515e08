//! How a container is to be stopped, by the annotations that kubelet has put on it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

pub const WORKLOAD_LIMIT: Duration = Duration::from_secs(120);
pub const NODE_POD_LIMIT: Duration = Duration::from_secs(30);
/// For both of these, and for the kills after them.
pub const TOTAL_LIMIT: Duration = Duration::from_secs(180);
/// As with kubelet, a container has this long even if its hook has used up the grace period.
pub const LEAST_GRACE: Duration = Duration::from_secs(2);

type Annotations = BTreeMap<String, String>;

pub fn grace_period(annotations: &Annotations, limit: Duration) -> Duration {
    let stated = annotations.get("io.kubernetes.pod.terminationGracePeriod");
    let seconds = stated.and_then(|seconds| seconds.parse().ok());
    seconds.map_or(limit, Duration::from_secs).min(limit)
}

#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PreStop {
    Exec { command: Vec<String> },
    Sleep { seconds: u64 },
}

impl PreStop {
    /// `None` also for an `httpGet` hook.
    pub fn of(annotations: &Annotations) -> Option<Self> {
        serde_json::from_str(annotations.get("io.kubernetes.container.preStopHandler")?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_has_its_own_grace_period_up_to_the_limit() {
        for (stated, expected) in [("45", 45), ("0", 0), ("3600", 120), ("soon", 120)] {
            let all = [("io.kubernetes.pod.terminationGracePeriod".into(), stated.into())].into();
            assert_eq!(grace_period(&all, WORKLOAD_LIMIT).as_secs(), expected);
        }
    }

    #[test]
    fn hooks_are_read_as_kubelet_writes_them() {
        let read = |json: &str| {
            PreStop::of(&[("io.kubernetes.container.preStopHandler".into(), json.into())].into())
        };
        let exec = PreStop::Exec { command: vec!["sync".into()] };
        assert_eq!(read(r#"{"exec":{"command":["sync"]}}"#), Some(exec));
        assert_eq!(read(r#"{"sleep":{"seconds":5}}"#), Some(PreStop::Sleep { seconds: 5 }));
        assert_eq!(read(r#"{"httpGet":{"port":80}}"#), None);
    }
}
