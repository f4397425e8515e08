//! The checks that need no identity: the machine, and its way to AWS.

use std::time::SystemTime;

use futures::future::join_all;
use host::probes;
use host::units::Unit;
use model::config::{Config, Provider};
use model::facts::Facts;
use model::health::Check;
use model::{Problem, Result, partition, paths};
use net::Http;

pub async fn machine(config: &Config, facts: &Facts) -> Vec<Check> {
    let ntp = match probes::clock_is_synchronized().await {
        true => Ok("the clock is kept in step".into()),
        false => Err(Problem::new(
            "the clock may drift",
            "no NTP service reports it as synchronized",
            "Run `timedatectl set-ntp true`, or set up chrony.",
        )),
    };
    vec![
        Check::new("swap", swap(config, facts)),
        Check::new("limits", limits()),
        Check::new("proxy", proxy(config).await),
        Check::advisory("ntp", ntp),
    ]
}

fn swap(config: &Config, facts: &Facts) -> Result<String> {
    match facts.swap.active.join(", ") {
        areas if areas.is_empty() => Ok("swap is off".into()),
        areas
            if config.kubelet.setting("fail-swap-on", "failSwapOn").as_deref() == Some("false") =>
        {
            Ok(format!("kubelet tolerates {areas}"))
        }
        areas => Err(Problem::new(
            "swap is on",
            format!("kubelet does not start with {areas} in use"),
            "`nodegraft init` or `repair` switches it off. To keep it, set spec.kubelet.config.failSwapOn to false.",
        )),
    }
}

fn limits() -> Result<String> {
    for (name, key, least) in [("Max open files", "nofile", 1024), ("Max processes", "nproc", 4096)]
    {
        if let Some(limit) = probes::limit(name).filter(|&limit| limit < least) {
            return Err(Problem::new(
                format!("the limit {key} is low"),
                format!("it is {limit}, and a node needs {least}"),
                "Raise it in /etc/security/limits.conf.",
            ));
        }
    }
    Ok("the limits on files and processes are high enough".into())
}

/// A proxy's address may hold a password, so it is never quoted.
async fn proxy(config: &Config) -> Result<String> {
    if let Some(stated) = &config.proxy {
        let used = if stated.is_used() {
            "gives the node's services their proxy"
        } else {
            "names no proxy"
        };
        return Ok(format!("spec.proxy {used}"));
    }
    let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
        if value(name).zip(value(&name.to_lowercase())).is_some_and(|(upper, lower)| upper != lower)
        {
            let cause = format!(
                "{name} and {} differ, and programs disagree on which counts",
                name.to_lowercase()
            );
            return Err(Problem::new(
                "the proxy is set in two ways",
                cause,
                "Give both the same value.",
            ));
        }
    }
    if value("HTTPS_PROXY").or(value("https_proxy")).is_none() {
        return Ok("no proxy is set".into());
    }
    let names = [paths::AGENT_UNIT, paths::CONTAINERD_UNIT, paths::KUBELET_UNIT];
    let lacks_it = |unit: &Unit| {
        let is_proxy = |one: &String| one.to_uppercase().starts_with("HTTPS_PROXY=");
        unit.is_running() && !unit.environment().iter().any(is_proxy)
    };
    let units = names.into_iter().zip(Unit::look_up_all(&names).await?);
    let without: Vec<_> = units.filter(|(_, unit)| lacks_it(unit)).map(|(name, _)| name).collect();
    if without.is_empty() {
        return Ok("the proxy is set for the node's services too".into());
    }
    Err(Problem::new(
        "a service does not use the proxy",
        format!("HTTPS_PROXY is set here, but not for {}", without.join(", ")),
        "Set spec.proxy, or run `nodegraft init` with this environment.",
    ))
}

pub async fn aws(config: &Config, http: &Http) -> Vec<Check> {
    let region = &config.cluster.region;
    let provider = match &config.provider {
        Provider::Token(_) => {
            let skipped = |name| Check::skipped(name, "a bootstrap token needs nothing of AWS");
            return ["dns", "endpoints", "clock"].map(skipped).into();
        }
        Provider::Ssm(_) => partition::service_host("ssm", region),
        Provider::RolesAnywhere { settings, .. } => {
            partition::service_host("rolesanywhere", &settings.region)
        }
    };
    let others = ["sts", "eks", "api.ecr"].map(|service| partition::service_host(service, region));
    let hosts: Vec<String> = [provider].into_iter().chain(others).collect();
    let (names, replies) = tokio::join!(
        join_all(hosts.iter().map(|host| net::resolve(host))),
        join_all(hosts.iter().map(|host| http.send(http.get(&format!("https://{host}/")))))
    );
    let date =
        replies.iter().flatten().find_map(|reply| reply.headers().get("date")?.to_str().ok());
    let clock = match aws::clock_offset(date, SystemTime::now()).transpose() {
        Some(offset) => Check::new(
            "clock",
            offset.map(|seconds| format!("it is within {} s of AWS's", seconds + 1)),
        ),
        None => Check::skipped("clock", "no AWS service has told its time"),
    };
    let reached = replies.into_iter().try_for_each(|reply| reply.map(drop));
    let resolved = names.into_iter().try_for_each(|found| found.map(drop));
    // Behind a proxy, the names need not resolve here.
    let dns = if reached.is_ok() { Check::advisory } else { Check::new };
    vec![
        dns("dns", resolved.map(|()| format!("all {} names of AWS resolve", hosts.len()))),
        Check::new("endpoints", reached.map(|()| format!("{} answer over TLS", hosts.join(", ")))),
        clock,
    ]
}
