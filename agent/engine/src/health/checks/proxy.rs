//! Whether the caller's proxy is the one that the node's services use. A proxy's address may hold a
//! password, so it is never quoted.

use host::units::Unit;
use model::health::Outcome;
use model::{Problem, paths};

use crate::health::debug_context::{DebugContext, Probed};

const UNITS: [&str; 3] = [paths::AGENT_UNIT, paths::CONTAINERD_UNIT, paths::KUBELET_UNIT];

pub async fn probe(context: &DebugContext) -> Probed {
    match &context.config.proxy {
        Some(stated) if stated.is_used() => {
            return Ok(Outcome::pass("spec.proxy gives the node's services their proxy"));
        }
        Some(_) => return Ok(Outcome::pass("spec.proxy names no proxy")),
        None => {}
    }
    let lacks_proxy = |unit: &Unit| {
        let is_proxy = |variable: &String| variable.to_uppercase().starts_with("HTTPS_PROXY=");
        unit.is_running() && !unit.environment().iter().any(is_proxy)
    };
    let units = UNITS.into_iter().zip(Unit::look_up_all(&UNITS).await.map_err(Outcome::Fail)?);
    let without: Vec<_> =
        units.filter(|(_, unit)| lacks_proxy(unit)).map(|(name, _)| name).collect();
    Ok(judge(|name| std::env::var(name).ok().filter(|value| !value.is_empty()), &without))
}

fn judge(variable: impl Fn(&str) -> Option<String>, units_without_proxy: &[&str]) -> Outcome {
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
        let lowercase = name.to_lowercase();
        if let (Some(upper), Some(lower)) = (variable(name), variable(&lowercase))
            && upper != lower
        {
            return Outcome::Fail(Problem::new(
                "the proxy variables conflict",
                format!("{name} and {lowercase} differ, and tools disagree on which counts"),
                "Give both the same value.",
            ));
        }
    }
    if variable("HTTPS_PROXY").or(variable("https_proxy")).is_none() {
        return Outcome::pass("no proxy is set");
    }
    if units_without_proxy.is_empty() {
        return Outcome::pass("the proxy is set for the node's services too");
    }
    Outcome::Fail(Problem::new(
        "a service does not use the proxy",
        format!("HTTPS_PROXY is set here, but not for {}", units_without_proxy.join(", ")),
        "Set spec.proxy, or run `nodegraft init` with this environment.",
    ))
}

#[test]
fn a_proxy_must_be_unambiguous_and_reach_the_units() {
    use model::health::Verdict::{Fail, Pass};
    let same = |_: &str| Some("http://proxy".to_owned());
    let differing = |name: &str| Some(format!("http://user:hunter2@{name}"));
    assert_eq!(judge(|_| None, &["kubelet.service"]).verdict(), Pass);
    assert_eq!(judge(same, &[]).verdict(), Pass);
    assert_eq!(judge(same, &["kubelet.service"]).verdict(), Fail);
    assert_eq!(judge(differing, &[]).verdict(), Fail);
    assert!(!judge(differing, &[]).detail().contains("hunter2"));
}
