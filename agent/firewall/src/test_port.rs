//! The self-test's port on the built-in pod network, which it gets from the CNI as a pod does.

use std::net::Ipv4Addr;
use std::path::Path;

use artifacts::files::{self, Explain};
use host::network_namespace::NetworkNamespace;
use host::process::Command;
use model::components::pod_network;
use model::self_test::{CONTAINER_NAME, POD_NAMESPACE};
use model::{Problem, Result, paths};
use serde_json::Value;

use crate::sandbox::CniResult;

/// Its neighbours remember it from the last test.
const MAC: &str = "02:67:72:61:66:74";

pub struct TestPort {
    pub namespace: NetworkNamespace,
    pub address: Ipv4Addr,
}

/// What the container runtime gives to our plugin. `None` unless that is the one in the file.
pub fn plugin_config() -> Option<Value> {
    let file = files::read(Path::new(&pod_network::config_path())).ok()??;
    let network: Value = serde_json::from_slice(&file).ok()?;
    let mut plugin = network["plugins"][0].clone();
    if plugin["type"] != paths::CNI_PLUGIN_NAME {
        return None;
    }
    plugin["name"] = network["name"].clone();
    plugin["cniVersion"] = network["cniVersion"].clone();
    Some(plugin)
}

/// Whatever comes of it, [`disconnect`] has to follow.
pub async fn connect(config: &Value) -> Result<TestPort> {
    let namespace = NetworkNamespace::new().or_explain("make", Path::new("a network namespace"))?;
    let result = call("ADD", config, &namespace.path()).await?;
    let address = serde_json::from_str::<CniResult>(&result).ok().and_then(|cni| cni.address());
    let address = address.ok_or_else(|| failed("ADD", "it has given no address"))?;
    Ok(TestPort { namespace, address })
}

/// Without the `port`, its namespace is gone, and has taken the veth with it.
pub async fn disconnect(config: &Value, port: Option<TestPort>) -> Result<()> {
    let namespace = port.as_ref().map(|port| port.namespace.path()).unwrap_or_default();
    call("DEL", config, &namespace).await.map(drop)
}

/// For the port of a test that was cut off, which still holds the address.
pub async fn disconnect_earlier(config: &Value) -> Result<()> {
    if host::tunnel::reservations().values().any(|sandbox| sandbox == CONTAINER_NAME) {
        disconnect(config, None).await?;
    }
    Ok(())
}

async fn call(command: &str, config: &Value, namespace: &str) -> Result<String> {
    let arguments = format!(
        "IgnoreUnknown=1;K8S_POD_NAMESPACE={POD_NAMESPACE};K8S_POD_NAME=self-test;K8S_POD_UID={CONTAINER_NAME};MAC={MAC}"
    );
    let plugin = format!("{}/{}", paths::CNI_BIN_DIR, paths::CNI_PLUGIN_NAME);
    let output = Command::new(&plugin, [""; 0])
        .env("CNI_COMMAND", command)
        .env("CNI_CONTAINERID", CONTAINER_NAME)
        .env("CNI_NETNS", namespace)
        .env("CNI_IFNAME", "eth0")
        .env("CNI_PATH", paths::CNI_BIN_DIR)
        .env("CNI_ARGS", &arguments)
        .input(config.to_string())
        .output()
        .await?;
    if output.succeeded {
        return Ok(output.stdout);
    }
    let error: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
    let texts = Vec::from_iter(["msg", "details"].iter().filter_map(|key| error[key].as_str()));
    Err(failed(command, &if texts.is_empty() { output.error_message() } else { texts.join(": ") }))
}

fn failed(command: &str, cause: &str) -> Problem {
    Problem::new(
        "pods get no network on this machine",
        format!("the CNI's {command} has failed: {cause}"),
        "Correct what it names, and run `nodegraft repair`.",
    )
}
