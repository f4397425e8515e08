//! `hub check`: what a hub needs of its cluster and its AWS account, each with the command that
//! fixes it. It changes nothing.

mod access;
mod aws_account;
mod cluster_subnets;
mod endpoint_access;
mod network_policy;
mod on_request;
mod pod_holding;
mod remote_networks;
mod state;

use std::path::Path;

use cluster::overlay_peers::{AwsRole, Records};
use model::Result;
use model::config::HubConfig;
use model::health::Check;

pub(crate) use self::access::connect;
pub use self::access::{ClusterPermissions, cluster_permissions};
pub(crate) use self::aws_account::aws_account;
pub use self::aws_account::{route_tables, source_destination_check};
pub use self::cluster_subnets::{VpcLayout, cluster_subnets};
pub use self::endpoint_access::endpoint_access;
pub use self::network_policy::network_policy;
pub use self::on_request::answer_requests;
pub use self::pod_holding::pod_holding;
pub use self::remote_networks::remote_networks;
pub use self::state::stored_state;
use crate::control::STATE_DIR;
use crate::gateway::Ec2Vpc;

pub async fn check(config: &HubConfig) -> Result<Vec<Check>> {
    let role = AwsRole::of(config, &host::proxy::saved())?;
    let (cluster, mut checks) = connect(config, role.as_ref()).await;
    let cluster = cluster.ok();
    checks.extend(stored_state(cluster.as_ref(), Path::new(STATE_DIR)).await);
    checks.push(network_policy(config, cluster.as_ref().map(|cluster| &cluster.client)).await);
    checks.push(pod_holding(cluster.as_ref().map(|cluster| &cluster.client)).await);
    let records = cluster.map(|cluster| Records::new(cluster.client));
    let vpc = role.map(|role| Ec2Vpc::new(role, config.interface.clone()));
    checks.extend(aws_account(config, vpc.as_ref(), records.as_ref()).await);
    Ok(checks)
}
