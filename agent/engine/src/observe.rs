//! Looks at what is there. It changes nothing, and never takes the ledger's word.

use std::collections::BTreeMap;
use std::path::Path;

use futures::future::try_join_all;
use host::units::Unit;
use host::{blocking, files, firewall, images, kernel};
use model::recipes::Desired;
use model::resource::{Id, Observed, Spec};
use model::{Result, fstab};

use crate::machine::Machine;

pub async fn all(machine: &Machine, desired: &Desired) -> Result<BTreeMap<Id, Observed>> {
    let looks = desired.resources.iter().map(async |resource| {
        Result::<_>::Ok((resource.id(), one(machine, &resource.spec).await?))
    });
    Ok(try_join_all(looks).await?.into_iter().collect())
}

pub async fn path(path: &Path) -> Result<Observed> {
    let path = path.to_owned();
    blocking(move || files::observe(&path)).await
}

pub async fn one(machine: &Machine, spec: &Spec) -> Result<Observed> {
    let whether = |present| if present { Observed::Present } else { Observed::Absent };
    let value = |value: Option<String>| value.map_or(Observed::Absent, Observed::Value);
    Ok(match spec {
        Spec::File { .. } | Spec::Link { .. } | Spec::Agent { .. } | Spec::Program { .. } => {
            path(Path::new(&spec.id().name)).await?
        }
        Spec::Archive { .. } => {
            let archive = spec.id();
            let names: Vec<String> = machine
                .book
                .read(|ledger| ledger.members(&archive).map(|(id, _)| id.name.clone()).collect());
            let seen = try_join_all(names.iter().map(|name| path(Path::new(name)))).await?;
            Observed::Members(names.into_iter().zip(seen).collect())
        }
        Spec::Packages(packages) => Observed::Outstanding(machine.packages.missing(packages).await),
        Spec::Account(name) => whether(host::accounts::exists(name)),
        Spec::Module(name) => whether(kernel::has_module(name)),
        Spec::Sysctl { key, .. } => value(kernel::sysctl(key)),
        Spec::SwapOff => {
            Observed::Outstanding(kernel::swap_areas().into_iter().map(|area| area.path).collect())
        }
        Spec::SwapLinesOff { path } => {
            whether(!fstab::has_swap(&files::read(Path::new(path))?.unwrap_or_default()))
        }
        Spec::OpenPort { firewall, ports } => whether(firewall::is_open(*firewall, ports).await),
        Spec::Image(name) => whether(images::has(name).await),
        Spec::Autostart(unit) => whether(Unit::look_up(unit).await?.starts_at_boot()),
        Spec::Running { unit, .. } => whether(Unit::look_up(unit).await?.is_running()),
        Spec::Label { key, .. } => value(
            machine.membership()?.node.as_ref().and_then(|node| node.labels.get(key).cloned()),
        ),
    })
}
