//! The pods' host ports. The plugin `portmap` writes their rules once, as a pod starts, so after a
//! flush it is called again with what the container runtime has kept of that call.

use std::path::Path;

use model::components::pod_network::{CNI_CACHE, NETWORK};
use model::{Result, paths};
use serde_json::{Value, json};

use super::pod_addresses::reservations;
use crate::iptables;
use crate::process::Command;

const CHAIN: &str = "CNI-HOSTPORT-DNAT";

/// `None` for a sandbox without host ports.
fn cached_call(sandbox: &str) -> Option<Value> {
    let path = Path::new(CNI_CACHE).join(format!("{NETWORK}-{sandbox}-eth0"));
    let call: Value = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    call["capabilityArgs"]["portMappings"].get(0)?;
    Some(call)
}

/// The sandboxes whose rules are gone, each with its call.
async fn lost() -> Vec<(String, Value)> {
    let with_call = |sandbox: String| cached_call(&sandbox).map(|call| (sandbox, call));
    let mut wanted = Vec::from_iter(reservations().into_values().filter_map(with_call));
    if !wanted.is_empty() {
        let (chain, prerouting) =
            tokio::join!(iptables::rules("nat", CHAIN), iptables::rules("nat", "PREROUTING"));
        let is_reached = prerouting.is_some_and(|rules| rules.contains(CHAIN));
        let rules = chain.unwrap_or_default();
        wanted.retain(|(sandbox, _)| !is_reached || !rules.contains(sandbox.as_str()));
    }
    wanted
}

pub(super) async fn are_in_place() -> bool {
    lost().await.is_empty()
}

pub async fn restore() -> Result<()> {
    for (sandbox, call) in lost().await {
        portmap("ADD", &sandbox, &call).await?;
        // The pod may have been ending, and its rules would take the port from the next one.
        if !reservations().into_values().any(|holder| holder == sandbox) {
            portmap("DEL", &sandbox, &call).await?;
        }
    }
    Ok(())
}

async fn portmap(verb: &str, sandbox: &str, call: &Value) -> Result<()> {
    let config = json!({
        "cniVersion": call["result"]["cniVersion"],
        "name": NETWORK,
        "type": "portmap",
        "runtimeConfig": {"portMappings": call["capabilityArgs"]["portMappings"]},
        "prevResult": call["result"],
    });
    let interfaces = call["result"]["interfaces"].as_array().into_iter().flatten();
    let namespace = interfaces.filter_map(|end| end["sandbox"].as_str()).next();
    Command::new(&format!("{}/portmap", paths::CNI_BIN_DIR), [""; 0])
        .env("CNI_COMMAND", verb)
        .env("CNI_CONTAINERID", sandbox)
        .env("CNI_NETNS", namespace.unwrap_or_default())
        .env("CNI_IFNAME", "eth0")
        .env("CNI_PATH", paths::CNI_BIN_DIR)
        .input(config.to_string())
        .run("cannot restore a pod's host ports", "Delete the pod, so that it starts again.")
        .await
}
