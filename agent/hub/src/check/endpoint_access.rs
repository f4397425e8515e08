//! The check `endpoint-access`: from where a machine that has yet to enrol reaches the API server.
//! It only warns, since the sites may well be those that can.

use aws::eks::VpcConfig;
use model::Problem;
use model::config::HubConfig;
use model::health::Check;

pub const NAME: &str = "endpoint-access";

const PASS_THROUGH: &str =
    "set spec.gateway.enrolmentPassthrough, which opens the endpoint to whoever can reach a hub";

pub fn endpoint_access(cluster: &VpcConfig, config: &HubConfig) -> Check {
    let admitted =
        format!("publicAccessCidrs admits only {}", cluster.public_access_cidrs.join(", "));
    let limit =
        if cluster.endpoint_public_access { &admitted } else { "endpointPublicAccess is off" };
    let shut_out = |fix: String| Err(Problem::new("not every site can join", limit, fix));
    let outcome = if cluster.endpoint_public_access && !cluster.restricts_public_access() {
        Ok("the public endpoint admits every address".into())
    } else if !cluster.endpoint_private_access {
        Err(Problem::new(
            "only listed addresses reach the API server, the hubs' too",
            format!("{limit}, and endpointPrivateAccess is off"),
            "Add the public address of each hub and each site to publicAccessCidrs, or turn endpointPrivateAccess on.",
        ))
    } else if config.passthrough {
        Ok(format!("{limit}, and other sites enrol through the hub"))
    } else if cluster.endpoint_public_access {
        shut_out(format!("Add each site's public address to it, or {PASS_THROUGH}."))
    } else {
        shut_out(format!("Give each site a route to the VPC, or {PASS_THROUGH}."))
    };
    Check::advisory(NAME, outcome)
}
