//! What lets pods end gracefully when the machine shuts down. kubelet's unit does the stopping.

use jiff::SignedDuration;
use serde_json::Value;

use super::component::Component;
use super::inputs::{Built, Inputs};
use crate::config::Kubelet;
use crate::paths::{self, KUBELET_UNIT};
use crate::render::HEADER;
use crate::resource::{Id, Resource};

pub(super) const SETTINGS: Component = Component::node("shutdown", settings);

fn settings(inputs: &Inputs) -> Built {
    inputs.wait_for_confirmed_agent()?;
    let mut resources = vec![scopes_after_kubelet()];
    resources.extend(logind_delay(&inputs.config()?.kubelet));
    Ok(resources)
}

/// systemd would signal every process of every container as soon as the shutdown begins. It stops
/// units in the reverse of this order.
fn scopes_after_kubelet() -> Resource {
    let path = paths::unit_file("cri-containerd-.scope.d/10-nodegraft.conf");
    Resource::file(path, format!("{HEADER}[Unit]\nBefore={KUBELET_UNIT}\n"))
        .before(Id::unit(KUBELET_UNIT))
}

/// For kubelet's own graceful shutdown. It raises logind's delay in a file that loses to Ubuntu's
/// `unattended-upgrades-logind-maxdelay.conf`, has logind reload, and gives up if that has not helped.
fn logind_delay(kubelet: &Kubelet) -> Option<Resource> {
    let by_priority = kubelet.config.get("shutdownGracePeriodByPodPriority");
    let periods = by_priority.and_then(Value::as_array).into_iter().flatten();
    let sum: u64 = periods.filter_map(|each| each["shutdownGracePeriodSeconds"].as_u64()).sum();
    let stated = kubelet.config.get("shutdownGracePeriod").and_then(Value::as_str);
    let whole = stated.and_then(|text| text.parse::<SignedDuration>().ok()).unwrap_or_default();
    let seconds = sum.max(whole.as_secs_f64().ceil() as u64);
    if seconds == 0 {
        return None;
    }
    let text = format!("{HEADER}[Login]\nInhibitDelayMaxSec={seconds}\n");
    let file = Resource::file("/etc/systemd/logind.conf.d/zz-nodegraft.conf", text);
    Some(file.restarts(KUBELET_UNIT))
}
