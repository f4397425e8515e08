//! Puts our chains into iptables' table `filter`.

use std::path::Path;

use model::Result;
use model::firewall::chains::{self, Chains};

use crate::netlink::link;
use crate::{iptables, system_files};

/// Those that exist, and whose frames do not pass through iptables yet.
fn unfiltered_bridges(wanted: &Chains) -> impl Iterator<Item = &String> {
    let switch = |name| format!("/sys/class/net/{name}/bridge/nf_call_iptables");
    wanted.filtered_bridges.iter().filter(move |name| system_files::text(switch(*name)) == "0")
}

/// Names what [`apply`] would have to put right.
pub async fn lacks(wanted: &Chains) -> Vec<String> {
    let filter = iptables::filter_table().await.unwrap_or_default();
    let chains = wanted.lacking_in(&filter).into_iter().map(str::to_owned);
    chains
        .chain(unfiltered_bridges(wanted).map(|name| format!("the filtering of {name}")))
        .collect()
}

pub async fn apply(wanted: &Chains) -> Result<()> {
    for bridge in unfiltered_bridges(wanted) {
        link::filter_bridged_ipv4(bridge)?;
    }
    let filter = iptables::filter_table().await.unwrap_or_default();
    iptables::apply("iptables", &wanted.script(&filter), "cannot set the node's iptables chains")
        .await
}

/// At a boot. Without its file, the first repair puts them in.
pub async fn load_saved() -> Result<()> {
    crate::accounts::require_root("load-chains")?;
    let Some(saved) = saved()? else { return Ok(()) };
    if saved.keeps_dockers_policy {
        iptables::set_forward_policy("DROP").await?;
    }
    apply(&saved).await
}

fn saved() -> Result<Option<Chains>> {
    artifacts::store::load(Path::new(Chains::PATH), Chains::FORMAT)
}

/// Whether `DROP` is the policy of `FORWARD`, or was before somebody flushed the rules.
pub(crate) async fn has_seen_drop_policy() -> bool {
    saved().ok().flatten().is_some_and(|saved| saved.keeps_dockers_policy)
        || iptables::drops_forwarding_by_default().await
}

pub async fn remove() -> Result<()> {
    iptables::remove_chains(|name| chains::NAMES.contains(&name)).await
}
