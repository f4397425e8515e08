//! The caller's limits on files and processes.

use host::probes;
use model::Problem;
use model::health::Outcome;

use crate::health::debug_context::Probed;

pub async fn probe() -> Probed {
    Ok(judge(probes::limit("Max open files"), probes::limit("Max processes")))
}

/// `None` is no limit.
fn judge(files: Option<u64>, processes: Option<u64>) -> Outcome {
    for (key, limit, minimum) in [("nofile", files, 1024), ("nproc", processes, 4096)] {
        if let Some(limit) = limit
            && limit < minimum
        {
            return Outcome::Fail(Problem::new(
                format!("the limit {key} is low"),
                format!("it is {limit}, and a node needs {minimum}"),
                "Raise it in /etc/security/limits.conf.",
            ));
        }
    }
    Outcome::pass("the limits on files and processes are high enough")
}

#[test]
fn only_a_limit_below_the_minimum_fails() {
    use model::health::Verdict::{Fail, Pass};
    let outcomes = [judge(Some(1024), None), judge(Some(1023), None), judge(None, Some(4095))];
    assert_eq!(outcomes.map(|outcome| outcome.verdict()), [Pass, Fail, Fail]);
}
