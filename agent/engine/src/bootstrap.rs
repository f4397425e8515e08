//! Admission to a cluster that is not EKS: find its authority, trade the token for a certificate, and
//! read what it expects of a kubelet.

use std::sync::Arc;

use cluster::{Answer, AuthStatus, ClientAuth, NodeClient};
use futures::FutureExt;
use host::certificates;
use host::net::{self, ApiRoute, Http};
use identity::Identity;
use identity::certificate::{ClientCert, Request};
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use model::cluster::{self as facts, Cluster, Connection, KubeadmSettings};
use model::config::{self, Bootstrap, Config};
use model::repair::History;
use model::{Problem, Result, checks, paths};

use crate::admission::{self, ClusterAccess};
use crate::book;
use crate::machine::Machine;

const SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const RETRY: SignedDuration = SignedDuration::from_mins(10);
const CLUSTER_INFO: &str = "api/v1/namespaces/kube-public/configmaps/cluster-info";
const NEW_TOKEN: &str = "Make one with `kubeadm token create`. Then repeat the command with it, \
    or on a node that has joined before, run `nodegraft init --token TOKEN`.";
const BIND_TOKEN: &str = "Bind the token's group to the cluster roles system:node-bootstrapper and \
    system:certificates.k8s.io:certificatesigningrequests:nodeclient, as kubeadm does.";
const BIND_NODES: &str = "Bind the group system:nodes to the cluster role \
    system:certificates.k8s.io:certificatesigningrequests:selfnodeclient, as kubeadm does.";

/// `None` if the node has no certificate that works, and `may_ask` for one is false. Nothing is
/// written: a new certificate waits in the membership.
pub async fn admit(
    identity: Identity,
    config: &Config,
    bootstrap: &Bootstrap,
    may_ask: bool,
) -> Result<Option<ClusterAccess>> {
    let (settings, name) = (&config.cluster, identity.profile().node_name.clone());
    let (endpoint, joined) = (settings.endpoint.clone().unwrap_or_default(), book::peek()?.cluster);
    let known = joined.as_ref().map(|one| &one.connection).filter(|one| one.endpoint == endpoint);
    let mut connection = Connection {
        ca: authority(&endpoint, settings.ca.as_ref(), known, bootstrap).await?,
        endpoint,
        service_cidr: IpNet::default(),
        node_networks: Vec::new(),
        pod_networks: Vec::new(),
        tunnelled: Vec::new(),
    };
    joined.iter().try_for_each(|joined| checks::same_api_server(joined, &connection))?;
    let detour = admission::detour(&mut connection, config, &name).await?;
    let way = Way { connection: &connection, detour: detour.as_ref(), name: &name };

    let mut pair = ClientCert::latest(&name).map(|(pair, _)| pair);
    if pair.is_none() || way.with(pair.as_ref())?.auth_status().await? != AuthStatus::Accepted {
        let asker = way.with_token(bootstrap).await?;
        if !may_ask {
            return Ok(None);
        }
        pair = Some(ask(&asker, &name, BIND_TOKEN).await?);
    }
    let api = way.with(pair.as_ref())?;
    let (version, node, kubelet, kubeadm) = tokio::try_join!(
        api.version(),
        api.node(),
        api.system_setting("kubelet-config", "kubelet"),
        api.system_setting("kubeadm-config", "ClusterConfiguration"),
    )?;
    let (mut ways, [services, pods]) =
        (KubeadmSettings::parse(&kubelet), facts::kubeadm_ranges(&kubeadm));
    if ways.dns.is_empty() {
        ways.dns.extend(api.service_address("kube-system", "kube-dns").await?);
    }
    connection.pod_networks = pods;
    connection.service_cidr = match settings.service_cidr.or(services.first().copied()) {
        Some(range) => range,
        None => least_service_range(&api).await?,
    };
    tracing::info!("{} (Kubernetes {version}) accepts this node", connection.endpoint);
    let (name, region) = (settings.name.clone(), String::new());
    let cluster = Cluster { name, region, version, connection, kubeadm: Some(ways) };
    Ok(Some(ClusterAccess { identity: Arc::new(identity), api, cluster, sight: Ok(node), pair }))
}

/// The 256 addresses at its start, which hold the API server's Service and usually DNS.
async fn least_service_range(api: &NodeClient) -> Result<IpNet> {
    let address = api.service_address("default", "kubernetes").await?.map(IpNet::from);
    let range = address.and_then(|one| IpNet::new(one.addr(), one.max_prefix_len() - 8).ok());
    range.map(|range| range.trunc()).ok_or_else(|| {
        let cause = "neither kubeadm-config nor the Service kubernetes can be read";
        Problem::new("cannot tell the cluster's Service range", cause, "Set spec.cluster.cidr.")
    })
}

async fn authority(
    endpoint: &str,
    given: Option<&String>,
    known: Option<&Connection>,
    Bootstrap { ca_hashes, .. }: &Bootstrap,
) -> Result<String> {
    let pinned = |ca: &str| {
        let all = certificates::read(ca);
        let matching = all.iter().filter(|one| ca_hashes.contains(&one.key_hash));
        Some(matching.map(|one| &*one.pem).collect::<String>()).filter(|pem| !pem.is_empty()).ok_or_else(|| {
            let found: Vec<_> = all.iter().map(|one| format!("sha256:{}", one.key_hash)).collect();
            Problem::new(
                format!("the certificate authority of {endpoint} does not match the CA hash"),
                format!("it has {}", found.join(", ")),
                "Compare with `kubeadm token create --print-join-command` on the control plane. If \
                 that gives the hash that you used, something else is answering at this address.",
            )
        })
    };
    if let Some(ca) = given {
        return if ca_hashes.is_empty() { Ok(ca.clone()) } else { pinned(ca).map(|_| ca.clone()) };
    }
    if let Some(known) = known.filter(|known| pinned(&known.ca).is_ok()) {
        return Ok(known.ca.clone());
    }
    let proven = pinned(&announced(&Http::unverified()?, endpoint).await?)?;
    // Only now is it the cluster that speaks, and it may have a second authority.
    announced(&Http::for_cluster(&proven, None, None)?, endpoint).await
}

async fn announced(http: &Http, endpoint: &str) -> Result<String> {
    const WHAT: &str = "cannot get the cluster's certificate authority";
    let url = format!("{endpoint}/{CLUSTER_INFO}");
    let reply = net::retrying(|| http.send(http.get(&url))).await;
    let reply = reply.map_err(|problem| problem.during(WHAT))?;
    let (status, body) = (reply.status(), net::body(reply, 1 << 20).await?);
    let found: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    found["data"]["kubeconfig"].as_str().and_then(facts::announced_authority).ok_or_else(|| {
        Problem::new(
            WHAT,
            format!("{endpoint} shows strangers no cluster-info that holds one (HTTP {status})"),
            "Check the address. Or give the authority itself as spec.cluster.certificateAuthority.",
        )
    })
}

struct Way<'a> {
    connection: &'a Connection,
    detour: Option<&'a ApiRoute>,
    name: &'a str,
}

impl Way<'_> {
    fn with(&self, pair: Option<&ClientCert>) -> Result<NodeClient> {
        let login = ClientAuth::Certificate(pair.map(|pair| pair.private_pem.clone()));
        NodeClient::new(self.connection, self.detour, self.name, login)
    }

    async fn with_token(&self, bootstrap: &Bootstrap) -> Result<NodeClient> {
        let token = host::source::credential(&bootstrap.token, "token", config::bootstrap_token)?;
        // The part before the dot is public.
        let id = token.expose().split('.').next().unwrap_or_default().to_owned();
        let login =
            ClientAuth::Tokens(Arc::new(move || std::future::ready(Ok(token.clone())).boxed()));
        let api = NodeClient::new(self.connection, self.detour, self.name, login)?;
        match api.auth_status().await? {
            AuthStatus::Unknown => Err(Problem::new(
                format!("the cluster refuses the bootstrap token {id}"),
                "it has expired or was deleted, or its secret part is wrong",
                NEW_TOKEN,
            )),
            _ => Ok(api),
        }
    }
}

async fn ask(api: &NodeClient, name: &str, fix: &str) -> Result<ClientCert> {
    const WHAT: &str = "cannot get the node's certificate";
    let request = Request::new(name)?;
    let answer = api.request_certificate(SIGNER, &request.pem).await;
    let explain = |problem: Problem| problem.during(WHAT).fixed_by(fix);
    match answer.map_err(explain)? {
        Answer::Issued(chain) => Ok(request.answered(&chain)),
        Answer::Denied(why) => {
            Err(Problem::new(WHAT, format!("the cluster denies it: {why}"), fix))
        }
        Answer::None => Err(Problem::new(WHAT, "nobody has approved its request", fix)),
    }
}

/// Two clusters may have one address, as after `kubeadm reset`. A Node that is there shows that only
/// the authority is new.
pub fn check_is_same_cluster(membership: &ClusterAccess, has_pods: bool) -> Result<()> {
    let hashes = |pem: &str| certificates::read(pem).into_iter().map(|one| one.key_hash);
    let old: Vec<_> =
        hashes(&std::fs::read_to_string(paths::CLUSTER_CA).unwrap_or_default()).collect();
    let is_known =
        old.is_empty() || hashes(&membership.cluster.connection.ca).any(|one| old.contains(&one));
    if !has_pods || is_known || membership.node().is_some() {
        return Ok(());
    }
    Err(Problem::new(
        "this is not the cluster that the machine has joined",
        "it has another authority and no such Node, and kubelet would delete the old cluster's pods with their local data",
        "If those can go, add --new-identity.",
    ))
}

/// Gives kubelet the membership's certificate, if it has another, and then says so.
pub async fn hand_over(machine: &Machine) -> Result<bool> {
    let Some(pair) = &machine.membership()?.pair else { return Ok(false) };
    let is_new = !pair.is_kubelets();
    if is_new {
        let owe = |ledger: &mut model::ledger::Ledger| {
            ledger.restarts_owed.insert(paths::KUBELET_UNIT.into());
        };
        machine.book.update(owe).await?;
    }
    pair.put_in_force().map(|()| is_new)
}

/// Trades a worn certificate for a new one. kubelet takes that up with no restart, when it next runs
/// `nodegraft token`.
pub async fn renew(membership: &mut ClusterAccess, history: &mut History) -> Result<()> {
    if membership.sight.is_err() || !membership.pair.as_ref().is_some_and(ClientCert::is_worn) {
        return Ok(());
    }
    // Each try leaves a request in the cluster.
    let is_recent = |at: &Timestamp| (*at..*at + RETRY).contains(&Timestamp::now());
    if let Some((_, problem)) = history.unrenewed.clone().filter(|(at, _)| is_recent(at)) {
        return Err(problem);
    }
    let pair = ask(&membership.api, &membership.identity.profile().node_name, BIND_NODES).await;
    history.unrenewed = pair.as_ref().err().map(|problem| (Timestamp::now(), problem.clone()));
    let pair = pair?;
    pair.put_in_force()?;
    tracing::info!("renewed the node's certificate");
    membership.pair = Some(pair);
    Ok(())
}

/// For a node that has joined with a token, and cannot log in any more.
pub fn lapse(membership: &ClusterAccess) -> Option<Problem> {
    let identity = Some(&membership.identity).filter(|identity| !identity.uses_iam())?;
    let cause = match ClientCert::latest(&identity.profile().node_name) {
        Some((_, until)) if until > Timestamp::now() => return None,
        Some((_, until)) => format!("its certificate expired at {until}"),
        None => "its certificate is gone".into(),
    };
    Some(Problem::new("the node needs a fresh bootstrap token", cause, NEW_TOKEN))
}
