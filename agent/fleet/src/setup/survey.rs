//! All that `setup` reads before it decides anything.

use std::collections::BTreeMap;

use aws::ec2::{Ec2, RouteTable};
use aws::eks::{Eks, VpcConfig};
use aws::eks_admin::Access;
use aws::vpc::{IngressRule, Subnet};
use aws::workstation::Session;
use cluster::addons::Addons;
use cluster::admin::Admin;
use cluster::overlay_peers::Records;
use futures::TryFutureExt;
use futures::future::try_join_all;
use ipnet::{IpNet, Ipv4Net};
use model::{Problem, Result};

use super::permissions::Caller;
use super::stack::Deployed;
use crate::access::{EksAccess, explain};

#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub cluster: Cluster,
    pub vpc: Vpc,
    /// The caller's ARN.
    pub principal: String,
    /// What its access entry gives it.
    pub access: Option<Access>,
    /// `None` unless the caller is an administrator of the cluster.
    pub inside: Option<Inside>,
    pub deployed: Option<Deployed>,
}

#[derive(Debug, Clone, Default)]
pub struct Cluster {
    pub name: String,
    pub region: String,
    pub arn: String,
    pub endpoint: String,
    pub network: VpcConfig,
    pub security_group: String,
    pub services: Ipv4Net,
    pub takes_access_entries: bool,
    pub remote_nodes: Vec<IpNet>,
    pub remote_pods: Vec<IpNet>,
}

#[derive(Debug, Clone, Default)]
pub struct Vpc {
    pub id: String,
    pub networks: Vec<Ipv4Net>,
    pub subnets: Vec<Subnet>,
    pub tables: Vec<RouteTable>,
    /// The entries of those that the tables route, by ID.
    pub prefix_lists: BTreeMap<String, Vec<Ipv4Net>>,
    /// Of the cluster's security group, and of the cloud nodes' other ones.
    pub rules: Vec<IngressRule>,
}

/// What only the Kubernetes API can tell.
#[derive(Debug, Clone, Default)]
pub struct Inside {
    pub addons: Addons,
    pub hubs: HubRecords,
}

/// The names of the hubs that have a record in the cluster.
#[derive(Debug, Clone, Default)]
pub struct HubRecords {
    /// At the stack's addresses.
    pub own: Vec<String>,
    pub others: Vec<String>,
}

impl HubRecords {
    pub async fn read(admin: &Admin, deployed: Option<&Deployed>) -> Result<Self> {
        let addresses = deployed.map(|deployed| deployed.listed("Hubs")).unwrap_or_default();
        let records = Records::new(admin.client.clone());
        let mut found = Self::default();
        for (name, hub) in net::retrying(|| records.hubs()).await? {
            let is_own = hub.spec.advertise.is_some_and(|address| addresses.contains(&address));
            if is_own { &mut found.own } else { &mut found.others }.push(name);
        }
        Ok(found)
    }

    /// A hub may be added to ours by hand, but ours must not join an overlay that has other ranges.
    pub fn check_overlay_is_ours(&self) -> Result<()> {
        if self.others.is_empty() || !self.own.is_empty() {
            return Ok(());
        }
        Err(Problem::new(
            "the cluster has hubs that `setup` has not made",
            format!("they are {}", self.others.join(", ")),
            "Keep them, and join machines with `nodegraft add -c FILE`. To start afresh, stop them and run \
             `nodegraft hub manifest | kubectl delete -f -`.",
        ))
    }
}

impl Cluster {
    fn of(eks: &EksAccess) -> Result<Self> {
        let described = &eks.description;
        let refuse = |cause: String, fix: &str| {
            Problem::new(format!("cannot prepare the cluster {}", eks.name), cause, fix)
        };
        let status = described.status.as_deref().unwrap_or("unknown");
        if !matches!(status, "ACTIVE" | "UPDATING") {
            return Err(refuse(format!("its status is {status}"), "Wait until it is ACTIVE."));
        }
        let services = described.kubernetes_network_config.as_ref();
        let services = services.and_then(|config| config.service_ipv4_cidr.as_ref()?.parse().ok());
        let services = services.ok_or_else(|| {
            refuse(
                "it uses IPv6, and EKS takes hybrid nodes only with IPv4".into(),
                "Use a cluster whose IP family is ipv4.",
            )
        })?;
        let network = described.resources_vpc_config.clone().unwrap_or_default();
        let security_group = network.cluster_security_group_id.clone().ok_or_else(|| {
            refuse("EKS names no security group for it".into(), "Use a cluster in an AWS region.")
        })?;
        let mode = described.access_config.as_ref();
        let mode = mode.and_then(|access| access.authentication_mode.as_deref());
        let [remote_nodes, remote_pods] = described.remote_networks();
        Ok(Self {
            name: eks.name.clone(),
            region: eks.session.region.clone(),
            arn: eks.arn.clone(),
            endpoint: described.endpoint.clone().unwrap_or_default(),
            network,
            security_group,
            services,
            takes_access_entries: matches!(mode, Some("API" | "API_AND_CONFIG_MAP")),
            remote_nodes,
            remote_pods,
        })
    }
}

impl Survey {
    /// `node_groups` are the security groups that `--node-security-group` names.
    pub async fn take(
        eks: &EksAccess,
        caller: &Caller,
        deployed: Option<Deployed>,
        node_groups: &[String],
    ) -> Result<Self> {
        let cluster = Cluster::of(eks)?;
        let Session { http, region, .. } = &*eks.session;
        let credentials = &eks.session.credentials().await?;
        let saved = deployed.iter().flat_map(|deployed| &deployed.settings.node_security_groups);
        let groups = [&cluster.security_group].into_iter().chain(node_groups).chain(saved);
        let id = cluster.network.vpc_id.clone().unwrap_or_default();
        let vpc =
            async { vpc(&Ec2 { http, region, credentials }, id, groups).await.map_err(explain) };
        let principal = caller.principal.clone();
        let access = async {
            let api = Eks { http, region, credentials };
            if !cluster.takes_access_entries
                || !api.access_entries(&eks.name).await?.contains(&principal)
            {
                return Ok(None);
            }
            api.access(&eks.name, &principal).await
        };
        let (vpc, access, inside) =
            tokio::try_join!(vpc, access.map_err(explain), inside(eks, deployed.as_ref()))?;
        Ok(Self { cluster, vpc, principal, access, inside, deployed })
    }
}

async fn vpc(
    ec2: &Ec2<'_>,
    id: String,
    groups: impl Iterator<Item = &String>,
) -> Result<Vpc, aws::Error> {
    let (networks, subnets, tables, rules) = tokio::try_join!(
        ec2.vpc_networks(&id),
        ec2.subnets(&id),
        ec2.route_tables_of_vpc(&id),
        try_join_all(groups.map(|group| ec2.ingress_rules(group))),
    )?;
    let mut prefix_lists = BTreeMap::new();
    for list in tables.iter().flat_map(|table| &table.prefix_lists) {
        if !prefix_lists.contains_key(list) {
            prefix_lists.insert(list.clone(), ec2.prefix_list(list).await?);
        }
    }
    Ok(Vpc { id, networks, subnets, tables, prefix_lists, rules: rules.concat() })
}

async fn inside(eks: &EksAccess, deployed: Option<&Deployed>) -> Result<Option<Inside>> {
    let admin = eks.admin()?;
    if !is_administrator(eks, &admin).await? {
        return Ok(None);
    }
    let (addons, hubs) = tokio::try_join!(admin.addons(), HubRecords::read(&admin, deployed))?;
    Ok(Some(Inside { addons, hubs }))
}

/// The first call to the API server. Its failure is explained by how EKS has set the endpoint up.
pub async fn is_administrator(eks: &EksAccess, admin: &Admin) -> Result<bool> {
    admin.is_administrator().await.map_err(|problem| {
        let network = eks.description.resources_vpc_config.clone().unwrap_or_default();
        let problem = problem.during("this workstation cannot reach the cluster's API server");
        if !network.endpoint_public_access {
            problem.fixed_by(
                "The endpoint is private. Run this from the VPC, or from a network with a route to it.",
            )
        } else if network.restricts_public_access() {
            problem.fixed_by(format!(
                "The cluster's publicAccessCidrs admit only {}. Run this from there, or add your address.",
                network.public_access_cidrs.join(", ")
            ))
        } else {
            problem
        }
    })
}
