//! The findings that go into the report.

use std::cmp::Reverse;

use model::health::{Check, Finding, Findings, NODE_CHECK, Outcome, Verdict};
use model::redact::Redactor;

const MAX_FINDINGS: usize = 8;
/// In bytes.
const MAX_TEXT: usize = 300;

/// The worst ones, and how many more there are. What passes is left out, since its details keep
/// changing.
pub fn select(findings: &Findings) -> (Vec<Check>, usize) {
    let mut bad: Vec<_> =
        findings.iter().filter(|finding| finding.outcome.verdict() >= Verdict::Warn).collect();
    if bad.is_empty() {
        return (Vec::new(), 0);
    }
    // Any other failure may be why the Node is not Ready.
    bad.sort_by_key(|finding| (Reverse(finding.outcome.verdict()), finding.check == NODE_CHECK));
    let omitted = bad.len().saturating_sub(MAX_FINDINGS);
    let redactor = Redactor::new([], &[]);
    (bad.into_iter().take(MAX_FINDINGS).map(|each| line(each, &redactor)).collect(), omitted)
}

fn line(Finding { check, outcome }: &Finding, redactor: &Redactor) -> Check {
    let clipped = |text: String| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
    let (detail, fix) = match outcome {
        // Joined first, a title that ends in "token" would make a secret of the cause.
        Outcome::Warn(problem) | Outcome::Fail(problem) => (
            format!("{}: {}", redactor.clean(&problem.what), redactor.clean(&problem.cause)),
            Some(clipped(redactor.clean(&problem.fix))),
        ),
        other => (redactor.clean(&other.detail()), None),
    };
    Check { name: check.clone().into(), result: outcome.verdict(), detail: clipped(detail), fix }
}

#[cfg(test)]
mod tests {
    use model::Problem;

    use super::*;

    #[test]
    fn failures_come_first_and_are_bounded_and_without_secrets() {
        let problem = |cause: &str| Problem::new("no token", cause, "é".repeat(1000));
        let warnings = vec![Finding::new("ntp", Outcome::Warn(problem("late"))); 20];
        let findings = warnings.into_iter().chain([
            Finding::new("clock", Outcome::pass("0.3 s off")),
            Finding::new(NODE_CHECK, Outcome::Fail(problem("not Ready"))),
            Finding::new("proxy", Outcome::Fail(problem("at http://me:hunter22@proxy"))),
        ]);
        let (lines, omitted) = select(&findings.collect());
        let names: Vec<_> = lines.iter().map(|line| &*line.name).collect();
        assert_eq!(names[..3], ["proxy", NODE_CHECK, "ntp"]);
        assert_eq!((lines.len(), omitted), (8, 14));
        assert_eq!(lines[0].detail, "no token: at http://<removed>@proxy");
        assert_eq!(lines[0].fix.as_ref().unwrap().len(), MAX_TEXT);
    }
}
