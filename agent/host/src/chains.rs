//! Puts our chains into iptables' tables `filter` and `mangle`.

use std::path::Path;

use model::Result;
use model::firewall::chains::{self, Chains, PodNetwork};
use model::firewall::metadata;

use crate::netlink::link;
use crate::{iptables, system_files};

/// Those that exist, and whose frames do not pass through iptables yet.
fn unfiltered_bridges(wanted: &Chains) -> impl Iterator<Item = &String> {
    let switch = |name| format!("/sys/class/net/{name}/bridge/nf_call_iptables");
    wanted.filtered_bridges.iter().filter(move |name| system_files::text(switch(*name)) == "0")
}

async fn metadata_listing() -> String {
    let (forward, ours) = tokio::join!(
        iptables::rules("mangle", "FORWARD"),
        iptables::rules("mangle", metadata::CHAIN)
    );
    [forward, ours].map(Option::unwrap_or_default).join("\n")
}

fn has_other_cni(wanted: &Chains) -> bool {
    matches!(wanted.pods, PodNetwork::Other(_))
}

/// Names what [`apply`] would have to put right.
pub async fn lacks(wanted: &Chains) -> Vec<String> {
    let lacks_metadata_chain = async {
        has_other_cni(wanted) && !metadata::is_in_place(wanted, &metadata_listing().await)
    };
    let (filter, lacks_metadata_chain) =
        tokio::join!(iptables::filter_table(), lacks_metadata_chain);
    let mut chains = wanted.lacking_in(&filter.unwrap_or_default());
    chains.extend(lacks_metadata_chain.then_some(metadata::CHAIN));
    let bridges = unfiltered_bridges(wanted).map(|name| format!("the filtering of {name}"));
    chains.into_iter().map(str::to_owned).chain(bridges).collect()
}

/// The built-in network needs none, and loses the chain from a time with another CNI.
async fn mangle_script(wanted: &Chains) -> Result<String> {
    if has_other_cni(wanted) {
        return Ok(metadata::script(wanted, &metadata_listing().await));
    }
    if iptables::rules("mangle", metadata::CHAIN).await.is_some() {
        iptables::remove_chains(|name| name == metadata::CHAIN).await?;
    }
    Ok(String::new())
}

pub async fn apply(wanted: &Chains) -> Result<()> {
    for bridge in unfiltered_bridges(wanted) {
        link::filter_bridged_ipv4(bridge)?;
    }
    let (filter, mangle) = tokio::join!(iptables::filter_table(), mangle_script(wanted));
    let script = wanted.script(&filter.unwrap_or_default()) + &mangle?;
    iptables::apply("iptables", &script, "cannot set the node's iptables chains").await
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
    iptables::remove_chains(|name| chains::NAMES.contains(&name) || name == metadata::CHAIN).await
}
