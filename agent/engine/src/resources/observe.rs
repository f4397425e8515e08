//! Looks at what is there. It changes nothing, and never takes the ledger's word.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use artifacts::{blocking, files};
use futures::future::try_join_all;
use host::firewall::{OpenPorts, Trusted};
use host::units::Unit;
use host::{images, iptables, kernel, tunnel};
use model::components::Desired;
use model::resource::{Id, Observed, Probe, Spec};
use model::{Result, fstab};

use super::context::HostContext;
use super::{nouveau, package_set, packaged, probe};

/// A service this young may simply not be up yet.
const START_UP: Duration = Duration::from_secs(20);
pub const REGISTRATION: Duration = Duration::from_secs(10);

fn whether(present: bool) -> Observed {
    if present { Observed::Present } else { Observed::Absent }
}

pub async fn all(context: &HostContext, desired: &Desired) -> Result<BTreeMap<Id, Observed>> {
    let specs = || desired.resources.iter().map(|resource| &resource.spec);
    let is_port = |spec: &&Spec| matches!(spec, Spec::OpenPort { .. });
    let ports = async {
        let mut open = OpenPorts::default();
        if let Some(Spec::OpenPort { firewall, .. }) = specs().find(is_port) {
            open = OpenPorts::of(*firewall).await;
        }
        let mut trusted = Trusted::default();
        if specs().any(|spec| matches!(spec, Spec::Trusted(_))) {
            trusted = Trusted::look_up().await;
        }
        let look = |spec: &Spec| match spec {
            Spec::Trusted(member) => Some((spec.id(), whether(trusted.includes(member)))),
            Spec::OpenPort { ports, .. } => Some((spec.id(), whether(open.include(ports)))),
            _ => None,
        };
        Ok(specs().filter_map(look).collect::<Vec<_>>())
    };
    let units = async {
        let of_units =
            specs().filter(|spec| matches!(spec, Spec::Running { .. } | Spec::Autostart(_)));
        let (of_units, ids): (Vec<_>, Vec<_>) = of_units.map(|spec| (spec, spec.id())).unzip();
        let mut names: Vec<&str> = ids.iter().map(|id| id.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        let states: BTreeMap<_, _> =
            names.iter().copied().zip(Unit::look_up_all(&names).await?).collect();
        let looks = of_units.iter().zip(&ids).map(async |(spec, id)| {
            let seen = match (spec, states.get(id.name.as_str())) {
                (Spec::Running { .. }, Some(unit)) => {
                    let resource = desired.resources.iter().find(|resource| resource.id() == *id);
                    service(context, resource.and_then(|resource| resource.probe.as_ref()), unit)
                        .await
                }
                (_, unit) => whether(unit.is_some_and(Unit::starts_at_boot)),
            };
            Result::<_>::Ok((id.clone(), seen))
        });
        try_join_all(looks).await
    };
    let others = try_join_all(specs().map(async |spec| {
        Result::<_>::Ok(one(context, spec).await?.map(|seen| (spec.id(), seen)))
    }));
    let (ports, units, others) = tokio::try_join!(ports, units, others)?;
    Ok(ports.into_iter().chain(units).chain(others.into_iter().flatten()).collect())
}

/// A unit counts as running only if it answers its health call, at the first or second try.
async fn service(context: &HostContext, probe: Option<&Probe>, unit: &Unit) -> Observed {
    if unit.has_job() || !unit.is_running() {
        return whether(unit.has_job());
    }
    let call = async || match probe {
        Some(Probe::Kubelet(kubelet)) => probe::kubelet_health(&context.local, kubelet).await,
        Some(Probe::Cri) => images::health().await,
        Some(Probe::OverlaySocket) => {
            probe::overlay_status().await.map(drop).map_err(|problem| problem.cause)
        }
        None => Ok(()),
    };
    if unit.running_for() > START_UP && call().await.is_err() {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(answer) = call().await {
            return Observed::Unhealthy(format!("hung, it fails its health call: {answer}"));
        }
    }
    let gone = context.access.as_ref().is_some_and(|member| matches!(member.snapshot, Ok(None)));
    if matches!(probe, Some(Probe::Kubelet(_))) && gone && unit.running_for() > REGISTRATION {
        return Observed::Unhealthy("its Node object is gone".into());
    }
    Observed::Present
}

pub async fn path(path: &Path) -> Result<Observed> {
    let path = path.to_owned();
    // Most are small or known, and a thread for each would cost more than it saves.
    if host::digest_cache::is_quick(&path) {
        host::inspect::observe(&path)
    } else {
        blocking(move || host::inspect::observe(&path)).await
    }
}

/// Firewall rules and units are looked at together, by [`all`].
pub async fn one(context: &HostContext, spec: &Spec) -> Result<Option<Observed>> {
    let value = |value: Option<String>| value.map_or(Observed::Absent, Observed::Value);
    Ok(Some(match spec {
        Spec::File { .. }
        | Spec::Link { .. }
        | Spec::Agent { .. }
        | Spec::Key { .. }
        | Spec::Program { .. }
        | Spec::Directory { .. } => path(Path::new(&spec.id().name)).await?,
        Spec::Archive { .. } => {
            let archive = spec.id();
            let names: Vec<String> = context
                .ledger
                .read(|ledger| ledger.members(&archive).map(|(id, _)| id.name.clone()).collect());
            let seen = try_join_all(names.iter().map(|name| path(Path::new(name)))).await?;
            Observed::Members(names.into_iter().zip(seen).collect())
        }
        Spec::Packages(packages) => Observed::Outstanding(context.packages.missing(packages).await),
        Spec::PackagedProgram(_) => {
            whether(Box::pin(packaged::is_as_recorded(context, &spec.id())).await?)
        }
        Spec::PackageSet(suite) => whether(package_set::is_in_place(context, suite).await),
        Spec::NouveauBlacklisted => whether(nouveau::has_been_tried(context, &spec.id())),
        Spec::Account(name) => whether(host::accounts::exists(name)),
        Spec::Module(name) => whether(kernel::has_module(name)),
        Spec::Sysctl { key, .. } => value(kernel::sysctl(key)),
        Spec::SwapOff => {
            Observed::Outstanding(kernel::swap_areas().into_iter().map(|area| area.path).collect())
        }
        Spec::SwapLinesOff { path } => {
            whether(!fstab::has_swap(&files::read(Path::new(path))?.unwrap_or_default()))
        }
        Spec::Forwarding => value(iptables::forward_policy().await),
        Spec::Tunnel(wanted) => Observed::Outstanding(tunnel::lacks(wanted).await?),
        Spec::Image(name) => whether(images::has(name).await),
        Spec::Label { key, .. } => {
            value(context.access()?.node().and_then(|node| node.labels.get(key).cloned()))
        }
        Spec::OpenPort { .. } | Spec::Trusted(_) | Spec::Autostart(_) | Spec::Running { .. } => {
            return Ok(None);
        }
    }))
}
