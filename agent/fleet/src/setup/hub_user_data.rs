//! What a hub's instance is given at its first boot.

use model::{Problem, Result, partition, paths, shell};
use serde_json::{Value, json};

use super::machines::architecture;
use super::placement::Gateway;
use super::settings::{HubSettings, Settings, object_key};
use super::stack::BUCKET;
use super::survey::Cluster;
use crate::cloud_init;
use crate::hub_unit::{UNIT, UNIT_TEXT};

/// Stands on both sides of the logical ID of a resource whose value CloudFormation puts there.
const MARK: &str = "@@";

/// `address` is the logical ID of the hub's Elastic IP.
pub fn config(cluster: &Cluster, settings: &Settings, gateway: &Gateway, address: &str) -> String {
    let nodes = settings.node_cidrs.iter().map(|cidr| json!({"cidr": cidr, "use": "node"}));
    let pods = settings.pod_cidrs.iter().map(|cidr| json!({"cidr": cidr, "use": "pod"}));
    let mut config = json!({
        "apiVersion": "nodegraft.io/v1alpha1",
        "kind": "HubConfig",
        "spec": {
            "cluster": {"name": cluster.name, "region": cluster.region},
            "advertise": format!("{MARK}{address}{MARK}:443"),
            "subnets": Vec::from_iter(nodes.chain(pods)),
            "gateway": {
                "networks": gateway.networks,
                "routeTableIds": gateway.route_tables,
                "enrolmentPassthrough": settings.hubs.as_ref().is_some_and(|hubs| hubs.passthrough),
            },
        },
    });
    if settings.hubs.as_ref().is_some_and(|hubs| hubs.metrics) {
        // The hubs' security group keeps the internet from this port.
        config["spec"]["metrics"] = json!({"listen": "0.0.0.0:9642"});
    }
    serde_yaml::to_string(&config).expect("it is plain data")
}

/// Fails where a hub would not start with these settings.
pub fn check(cluster: &Cluster, settings: &Settings, gateway: &Gateway) -> Result<()> {
    let text = config(cluster, settings, gateway, "address").replace(MARK, "");
    let Err(mistakes) = model::config::read_hub(text.as_bytes()) else { return Ok(()) };
    let causes = Vec::from_iter(mistakes.iter().map(|one| format!("{} {}", one.field, one.cause)));
    Err(Problem::new(
        format!("the hubs cannot use the ranges {:?}", settings.cidrs()),
        causes.join("; "),
        "Keep the ranges apart, and give the pods at least a /24.",
    ))
}

/// The value of the instance's `UserData`.
pub fn render(
    region: &str,
    settings: &Settings,
    hubs: &HubSettings,
    number: u8,
    config: &str,
) -> Value {
    let arch = architecture(&hubs.instance_type);
    let digest = &settings.binaries[arch.as_str()].digest;
    let host = partition::service_host("s3", region);
    let url = format!("https://{MARK}{BUCKET}{MARK}.{host}/{}", object_key(arch, digest));
    let signing = include_str!("../../../../cloud-init/sign.sh");
    let signing = format!("\nregion={}\n{}", shell::quote(region), signing.trim_end());
    let console = include_str!("../../../../cloud-init/console.conf");
    let text = cloud_init::user_data_for(
        (UNIT, UNIT_TEXT),
        &cloud_init::fetch_script(&url, digest, &signing),
        &[
            (paths::HUB_CONFIG, 0o600, config),
            (&format!("{}.d/20-console.conf", paths::unit_file(UNIT)), 0o644, console),
        ],
        false,
    );
    // A hub is named after its host, and EC2's own name may change with the instance.
    let text = format!("{text}\nhostname: nodegraft-{number}\nfqdn: nodegraft-{number}\n");
    let parts = text.split(MARK).enumerate();
    let parts = parts.map(|(n, part)| if n % 2 == 0 { json!(part) } else { json!({"Ref": part}) });
    json!({"Fn::Base64": {"Fn::Join": ["", Vec::from_iter(parts)]}})
}
