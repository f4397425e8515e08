//! What the flags of `setup` ask for. One that is left out keeps what an earlier run has saved.

use ipnet::Ipv4Net;

#[derive(Debug, Clone, Default)]
pub struct SetupFlags {
    pub no_overlay: bool,
    /// Added to the saved ones, since nodes may hold addresses in those.
    pub node_cidrs: Vec<Ipv4Net>,
    pub pod_cidrs: Vec<Ipv4Net>,
    pub route_tables: Vec<String>,
    pub gateway_networks: Vec<Ipv4Net>,
    pub subnets: Vec<String>,
    pub site_cidrs: Vec<Ipv4Net>,
    pub instance_type: Option<String>,
    pub ami: Option<String>,
    pub update_ami: bool,
    pub replace_hubs: bool,
    pub node_security_groups: Vec<String>,
    pub no_addons: bool,

    // Each of these widens access or cannot be undone.
    pub passthrough: Option<bool>,
    pub hub_metrics: Option<bool>,
    pub open_cloud_nodes: Option<bool>,
    pub change_authentication_mode: bool,
    pub edit_aws_node: bool,
    pub grant_admin: bool,
}

impl SetupFlags {
    /// The first flag among those given that only a cluster with hubs takes.
    pub fn hub_flag(&self) -> Option<&'static str> {
        let given = [
            ("--route-table", !self.route_tables.is_empty()),
            ("--gateway-network", !self.gateway_networks.is_empty()),
            ("--subnet", !self.subnets.is_empty()),
            ("--site-cidr", !self.site_cidrs.is_empty()),
            ("--instance-type", self.instance_type.is_some()),
            ("--ami", self.ami.is_some()),
            ("--update-ami", self.update_ami),
            ("--replace-hubs", self.replace_hubs),
            ("--enrolment-passthrough", self.passthrough.is_some()),
            ("--hub-metrics", self.hub_metrics.is_some()),
        ];
        given.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }
}

/// The flag's values, or else those from before.
pub fn given_or<T: Clone>(given: &[T], earlier: &[T]) -> Vec<T> {
    if given.is_empty() { earlier } else { given }.to_vec()
}
