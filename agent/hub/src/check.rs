//! `hub check`: what a hub needs of its cluster and its AWS account, each with the command that
//! fixes it. It changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use aws::ec2::Write;
use futures::future::try_join_all;
use ipnet::IpNet;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::PostParams;
use model::config::{EksCluster, HubConfig, Subnet};
use model::health::Check;
use model::{Problem, Result};
use serde_json::json;

use crate::account::Account;
use crate::api::{self, APPLY_MANIFEST, GROUP};
use crate::ca_secret::CaSecret;
use crate::records;
use crate::rights::{self, Lacking};
use crate::routes::{Routes, State};
use crate::storage::{Disk, RECORDS_FILE};
use cluster::overlay_peers::backup::{Backup, BackupConfigMap};
use cluster::overlay_peers::{HubClient, Records};

pub async fn check(config: &HubConfig) -> Result<Vec<Check>> {
    let account = Account::of(config)?;
    let (login, mut checks) = in_cluster(config, account.as_ref()).await;
    let login = login.ok();
    checks.extend(of_state(login.as_ref()).await);
    let records = login.map(|login| Records::new(login.client));
    checks.extend(in_account(config, account.as_deref(), records.as_ref()).await);
    Ok(checks)
}

/// Also gives the hub's login, or what keeps it from starting.
pub async fn in_cluster(
    config: &HubConfig,
    account: Option<&Arc<Account>>,
) -> (Result<HubClient>, Vec<Check>) {
    let role = account.filter(|_| config.kubeconfig.is_none());
    let admitted = async {
        let login =
            HubClient::connect(config, account.map(|account| &account.role), &host::proxy::saved())
                .await?;
        let (user, lacking) = admission(&login.client, role.map(Arc::as_ref)).await?;
        Result::<_>::Ok((login, user, lacking))
    };
    let (login, user, lacking) = match admitted.await {
        Ok(admitted) => admitted,
        Err(problem) => {
            let rbac = Check::skipped("rbac", "the cluster has not accepted the hub");
            return (Err(problem.clone()), vec![Check::new("access-entry", Err(problem)), rbac]);
        }
    };
    let lacks = |what: &str, rights: &[String]| {
        Problem::new(what, format!("{user} may not {}", rights.join(", ")), APPLY_MANIFEST)
    };
    let can_start = if lacking.essential.is_empty() {
        Records::new(login.client.clone()).list().await.map(drop)
    } else {
        Err(lacks("the hub lacks rights in the cluster", &lacking.essential))
    };
    let rbac = can_start.clone().and_then(|()| {
        if lacking.added_later.is_empty() {
            return Ok("it has its resources and every right".into());
        }
        Err(lacks("the hub works, but its manifest is an earlier release's", &lacking.added_later))
    });
    let checks = vec![
        Check::new("access-entry", Ok(format!("the cluster knows the hub as {user}"))),
        Check::new("rbac", rbac),
    ];
    (can_start.map(|()| login), checks)
}

/// What a running hub puts back by itself.
async fn of_state(login: Option<&HubClient>) -> [Check; 2] {
    let Some(login) = login else {
        return ["records", "ca-secret"].map(|name| Check::skipped(name, "the hub cannot read it"));
    };
    let disk = match Disk::of(login).await {
        Ok(disk) => disk,
        Err(problem) => {
            return ["records", "ca-secret"].map(|name| Check::new(name, Err(problem.clone())));
        }
    };
    let counted = count_records(login, &disk).await;
    let is_in_use = counted != Ok(0);
    let records =
        counted.map(|count| format!("the cluster has {count}, and none is known to be lost"));
    let ca_secret = CaSecret::new(login.client.clone(), disk).check(is_in_use).await;
    [Check::new("records", records), ca_secret]
}

async fn count_records(login: &HubClient, disk: &Disk) -> Result<usize> {
    let shared = BackupConfigMap::new(login.client.clone()).load().await?;
    let mut backup = disk.load::<Backup>(RECORDS_FILE).unwrap_or_default();
    let live = Records::new(login.client.clone()).list().await?;
    backup.merge(shared.unwrap_or_default(), &live);
    if backup.awaits_restore(&live) { Err(records::lost()) } else { Ok(live.len()) }
}

/// The hub's user name, and the rights that it lacks.
async fn admission(client: &kube::Client, role: Option<&Account>) -> Result<(String, Lacking)> {
    let entry = async |account: &Account, verb: &str, groups: &[String], cause: &str| {
        let (EksCluster { name, region }, role) =
            (&account.role.cluster, account.role.arn().await?);
        Err(Problem::new(
            format!("the cluster {name} does not accept {role} as a hub"),
            cause,
            format!(
                "Run `aws eks {verb}-access-entry --region {region} --cluster-name {name} \
                 --principal-arn {role} --kubernetes-groups {}`.",
                groups.join(" ")
            ),
        ))
    };
    let reviews = kube::Api::<SelfSubjectReview>::all(client.clone());
    let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let user = match (review, role) {
        (Ok(review), _) => review.status.and_then(|status| status.user_info).unwrap_or_default(),
        (Err(kube::Error::Api(status)), Some(account)) if status.code == 401 => {
            return entry(account, "create", &[GROUP.into()], "it has no access entry").await;
        }
        (Err(kube::Error::Api(status)), None) if status.code == 401 => {
            let fix = "Renew the credential in the hub's kubeconfig.";
            return Err(Problem::new("the cluster does not accept the hub", &status.message, fix));
        }
        (Err(error), _) => return Err(api::explain(error)),
    };
    let (lacking, mut groups) = (rights::lacking(client).await?, user.groups.unwrap_or_default());
    if let Some(account) = role
        && !lacking.essential.is_empty()
        && !groups.contains(&GROUP.into())
    {
        // The command replaces the entry's groups. One that a shell would misread is left out.
        let plain = |c: char| c.is_ascii_alphanumeric() || ":._-".contains(c);
        groups.retain(|group| !group.starts_with("system:") && group.chars().all(plain));
        groups.push(GROUP.into());
        return entry(account, "update", &groups, "its access entry lacks the hubs' group").await;
    }
    Ok((user.username.unwrap_or_default(), lacking))
}

/// With these wrong, a hub still enrols and relays.
pub async fn in_account(
    config: &HubConfig,
    account: Option<&Account>,
    records: Option<&Records>,
) -> Vec<Check> {
    let routing = account.filter(|_| !config.route_tables.is_empty());
    let forwarding = routing.or(account.filter(|_| config.interface.is_some()));
    let (tables, interface, networks) = tokio::join!(
        async { Some(route_tables(Routes { account: routing?, config }, records).await) },
        async { Some(source_and_destination(forwarding?).await) },
        async { Some(remote_networks(account?, config).await) },
    );
    let check = |name, outcome: Option<_>, unless| {
        outcome.map_or_else(|| Check::skipped(name, unless), |outcome| Check::new(name, outcome))
    };
    vec![
        check("route-tables", tables, "spec.gateway.routeTableIds lists none"),
        check("source-destination-check", interface, "no route table or interface is named"),
        check("remote-networks", networks, "spec.cluster names no EKS cluster"),
    ]
}

async fn route_tables(routes: Routes<'_>, records: Option<&Records>) -> Result<String> {
    let hubs: Option<BTreeSet<String>> = match records {
        Some(records) => Some(
            records.list().await?.into_values().flat_map(|peer| peer.spec.interfaces).collect(),
        ),
        None => None,
    };
    let mut found = routes.look(&hubs.clone().unwrap_or_default()).await?;
    let firsts = found.chunk_by(|one, other| one.table == other.table).map(|table| &table[0]);
    let trials = firsts.flat_map(|route| {
        [Write::Create, Write::Replace].map(|write| routes.write(write, route, true))
    });
    try_join_all(trials).await?;
    // Without the records, another hub's interface cannot be told from a stranger's.
    found.retain(|route| {
        hubs.is_some()
            || !matches!(&route.state, State::Foreign(theirs) if theirs.target.starts_with("eni-"))
    });
    routes.complaint(&found).await?;
    let missing = found.iter().filter(|route| route.state == State::Missing).count();
    let tables = routes.config.route_tables.join(", ");
    Ok(match missing {
        0 => format!("the hub may write {tables}, and no other route is in the way"),
        _ => format!("the hub may write {tables}, where the gateway has {missing} routes to make"),
    })
}

async fn source_and_destination(account: &Account) -> Result<String> {
    let (interface, region) = (account.interface().await?, &account.role.cluster.region);
    if !account.checks_source_and_destination().await? {
        return Ok(format!("{interface} may forward"));
    }
    Err(Problem::new(
        "EC2 drops what the hub forwards",
        format!("the source/destination check of {interface} is on"),
        format!(
            "Run `aws ec2 modify-network-interface-attribute --region {region} \
             --network-interface-id {interface} --no-source-dest-check`."
        ),
    ))
}

/// The networks that EKS must have, and those of `subnets` that it lacks. EKS allows no overlap.
fn covering(mut networks: Vec<IpNet>, subnets: &[Subnet]) -> (Vec<IpNet>, Vec<IpNet>) {
    let ranges = subnets.iter().map(|subnet| IpNet::V4(subnet.cidr));
    let outside: Vec<_> =
        ranges.filter(|range| !networks.iter().any(|one| one.contains(range))).collect();
    networks.retain(|one| !outside.iter().any(|range| range.contains(one)));
    networks.extend(&outside);
    (networks, outside)
}

async fn remote_networks(account: &Account, config: &HubConfig) -> Result<String> {
    let [nodes, pods] = account.role.describe_cluster().await?.remote_networks();
    let (nodes, pods) =
        (covering(nodes, &config.node_subnets), covering(pods, &config.pod_subnets));
    let outside: Vec<_> = nodes.1.iter().chain(&pods.1).map(IpNet::to_string).collect();
    if outside.is_empty() {
        return Ok("the hub's subnets lie in the cluster's remote networks".into());
    }
    let mut wanted = json!({"remoteNodeNetworks": [{"cidrs": nodes.0}]});
    if !pods.0.is_empty() {
        wanted["remotePodNetworks"] = json!([{"cidrs": pods.0}]);
    }
    let EksCluster { name, region } = &account.role.cluster;
    Err(Problem::new(
        "the control plane cannot reach all nodes and pods",
        format!("the cluster's remote networks lack {}", outside.join(", ")),
        format!(
            "Run `aws eks update-cluster-config --region {region} --name {name} --remote-network-config '{wanted}'`."
        ),
    ))
}
