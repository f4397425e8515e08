//! Joins a cluster that is not EKS: finds its CA, trades the bootstrap token for a client certificate,
//! and reads what the cluster expects of a kubelet.

use std::path::Path;
use std::sync::Arc;

use cluster::{AuthStatus, ClientAuth, CsrResult, NodeClient};
use futures::FutureExt;
use identity::Identity;
use identity::certificate::{ClientCert, Csr};
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use model::cluster::{self as model_cluster, Cluster, Connection, KubeadmSettings};
use model::config::{self, Bootstrap, Config};
use model::repair::History;
use model::{Problem, Result, checks, paths};
use net::{ApiRoute, Http, ProxyConfig};
use pki::Certificate;

use super::api_route;
use super::discovered::Mode;
use crate::resources::HostContext;
use crate::state::{ClusterAccess, StateDir};

const SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const RETRY: SignedDuration = SignedDuration::from_mins(10);
const CLUSTER_INFO: &str = "api/v1/namespaces/kube-public/configmaps/cluster-info";
const NEW_TOKEN: &str = "Make one with `kubeadm token create`. Then repeat the command with it, \
    or on a node that has joined before, run `nodegraft init --token TOKEN`.";
const BIND_TOKEN: &str = "Bind the token's group to the cluster roles system:node-bootstrapper and \
    system:certificates.k8s.io:certificatesigningrequests:nodeclient, as kubeadm does.";
const BIND_NODES: &str = "Bind the group system:nodes to the cluster role \
    system:certificates.k8s.io:certificatesigningrequests:selfnodeclient, as kubeadm does.";

/// `None` in a dry run, if the node has no certificate that works. Nothing is written: a new
/// certificate waits in the result.
pub async fn authenticate(
    identity: Identity,
    config: &Config,
    bootstrap: &Bootstrap,
    mode: Mode,
) -> Result<Option<ClusterAccess>> {
    let settings = &config.cluster;
    let name = identity.profile().node_name.clone();
    let endpoint = settings.endpoint.clone().unwrap_or_default();
    let joined = StateDir::system().ledger()?.cluster;
    let known = joined.as_ref().map(|cluster| &cluster.connection);
    let known = known.filter(|connection| connection.endpoint == endpoint);
    let mut connection = Connection {
        ca: find_ca(&endpoint, settings.ca.as_ref(), known, bootstrap, identity.proxy()).await?,
        endpoint,
        service_cidr: IpNet::default(),
        node_networks: Vec::new(),
        pod_networks: Vec::new(),
        tunnelled: Vec::new(),
        redirected: Vec::new(),
    };
    joined.iter().try_for_each(|joined| checks::same_api_server(joined, &connection))?;
    let route = api_route::for_join(&mut connection, config, &identity).await?;
    let connector = Connector {
        connection: &connection,
        route: route.as_ref(),
        name: &name,
        proxy: identity.proxy(),
    };

    let mut client_cert = ClientCert::latest(&name).map(|(client_cert, _)| client_cert);
    if client_cert.is_none()
        || connector.with(client_cert.as_ref())?.auth_status().await? != AuthStatus::Accepted
    {
        if mode.is_dry_run() && bootstrap.is_stand_in() {
            return Ok(None);
        }
        let bootstrap_client = connector.with_token(bootstrap).await?;
        if mode.is_dry_run() {
            return Ok(None);
        }
        client_cert = Some(request_certificate(&bootstrap_client, &name, BIND_TOKEN).await?);
    }
    let api = connector.with(client_cert.as_ref())?;
    let (version, node, kubelet, kubeadm) = tokio::try_join!(
        api.version(),
        api.node(),
        api.system_setting("kubelet-config", "kubelet"),
        api.system_setting("kubeadm-config", "ClusterConfiguration"),
    )?;
    let mut kubeadm_settings = KubeadmSettings::parse(&kubelet);
    let [services, pods] = model_cluster::kubeadm_cidrs(&kubeadm);
    if kubeadm_settings.dns.is_empty() {
        kubeadm_settings.dns.extend(api.service_address("kube-system", "kube-dns").await?);
    }
    if config.kubelet.setting("pod-manifest-path", "staticPodPath").is_none() {
        kubeadm_settings.static_pod_path.iter().try_for_each(|path| check_static_pods(path))?;
    }
    connection.pod_networks = pods;
    connection.service_cidr = match settings.service_cidr.or(services.first().copied()) {
        Some(range) => range,
        None => smallest_service_cidr(&api).await?,
    };
    tracing::info!("{} (Kubernetes {version}) accepts this node", connection.endpoint);
    let cluster = Cluster {
        name: settings.name.clone(),
        region: String::new(),
        version,
        connection,
        kubeadm: Some(kubeadm_settings),
    };
    Ok(Some(ClusterAccess {
        identity: Arc::new(identity),
        api,
        cluster,
        snapshot: Ok(node),
        client_cert,
    }))
}

/// kubelet would start an earlier cluster's control plane again.
fn check_static_pods(directory: &str) -> Result<()> {
    let manifests =
        ["etcd.yaml", "kube-apiserver.yaml"].map(|name| Path::new(directory).join(name));
    let Some(left) = manifests.iter().find(|path| path.exists()) else { return Ok(()) };
    Err(Problem::new(
        "this machine has the static pods of a control plane",
        format!("{} is in the cluster's staticPodPath, so kubelet would run it", left.display()),
        "Move the manifests away, or set spec.kubelet.config.staticPodPath to another directory.",
    ))
}

/// The 256 addresses at its start, which hold the API server's Service and usually DNS.
async fn smallest_service_cidr(api: &NodeClient) -> Result<IpNet> {
    let address = api.service_address("default", "kubernetes").await?.map(IpNet::from);
    let range = address.and_then(|host| IpNet::new(host.addr(), host.max_prefix_len() - 8).ok());
    range.map(|range| range.trunc()).ok_or_else(|| {
        let cause = "neither kubeadm-config nor the Service kubernetes can be read";
        Problem::new("cannot tell the cluster's Service CIDR", cause, "Set spec.cluster.cidr.")
    })
}

async fn find_ca(
    endpoint: &str,
    given: Option<&String>,
    known: Option<&Connection>,
    Bootstrap { ca_hashes, .. }: &Bootstrap,
    proxy: &ProxyConfig,
) -> Result<String> {
    let pinned = |ca: &str| {
        let all = Certificate::all_in(ca);
        let matching = all.iter().filter(|cert| ca_hashes.contains(&cert.spki_hash));
        Some(matching.map(Certificate::to_pem).collect::<String>()).filter(|pem| !pem.is_empty()).ok_or_else(|| {
            let found: Vec<_> = all.iter().map(|cert| format!("sha256:{}", cert.spki_hash)).collect();
            Problem::new(
                format!("the CA of {endpoint} does not match the CA hash"),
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
    let proven = pinned(&cluster_info_ca(&Http::unverified(proxy)?, endpoint).await?)?;
    // Only now is it the cluster that speaks, and it may have a second CA.
    cluster_info_ca(&Http::for_cluster(&proven, None, None, proxy)?, endpoint).await
}

async fn cluster_info_ca(http: &Http, endpoint: &str) -> Result<String> {
    const WHAT: &str = "cannot get the cluster's CA";
    let url = format!("{endpoint}/{CLUSTER_INFO}");
    let reply = net::retrying(|| http.send(http.get(&url))).await;
    let reply = reply.map_err(|problem| problem.during(WHAT))?;
    let status = reply.status();
    let body = net::body(reply, 1 << 20).await?;
    let found: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    found["data"]["kubeconfig"].as_str().and_then(model_cluster::cluster_info_ca).ok_or_else(|| {
        Problem::new(
            WHAT,
            format!("{endpoint} serves unauthenticated clients no cluster-info with a CA (HTTP {status})"),
            "Check the address. Or give the CA itself as spec.cluster.certificateAuthority.",
        )
    })
}

struct Connector<'a> {
    connection: &'a Connection,
    route: Option<&'a ApiRoute>,
    name: &'a str,
    proxy: &'a ProxyConfig,
}

impl Connector<'_> {
    fn with(&self, client_cert: Option<&ClientCert>) -> Result<NodeClient> {
        let auth =
            ClientAuth::Certificate(client_cert.map(|client_cert| client_cert.private_pem.clone()));
        NodeClient::new(self.connection, self.route, self.name, auth, self.proxy)
    }

    async fn with_token(&self, bootstrap: &Bootstrap) -> Result<NodeClient> {
        let token =
            artifacts::source::credential(&bootstrap.token, "token", config::bootstrap_token)?;
        // The part before the dot is public.
        let id = token.expose().split('.').next().unwrap_or_default().to_owned();
        let auth =
            ClientAuth::Tokens(Arc::new(move || std::future::ready(Ok(token.clone())).boxed()));
        let api = NodeClient::new(self.connection, self.route, self.name, auth, self.proxy)?;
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

async fn request_certificate(api: &NodeClient, name: &str, fix: &str) -> Result<ClientCert> {
    const WHAT: &str = "cannot get the node's certificate";
    let request = Csr::new(name)?;
    let answer = api.request_certificate(SIGNER, &request.pem).await;
    let explain = |problem: Problem| problem.during(WHAT).fixed_by(fix);
    match answer.map_err(explain)? {
        CsrResult::Issued(chain) => Ok(request.into_client_cert(&chain)),
        CsrResult::Denied(why) => {
            Err(Problem::new(WHAT, format!("the cluster denies it: {why}"), fix))
        }
        CsrResult::Pending => Err(Problem::new(WHAT, "nobody has approved its request", fix)),
    }
}

/// Two clusters may have one address, as after `kubeadm reset`. A Node that is there shows that only
/// the CA is new.
pub fn check_is_same_cluster(access: &ClusterAccess, has_pods: bool) -> Result<()> {
    let hashes = |pem: &str| Certificate::all_in(pem).into_iter().map(|cert| cert.spki_hash);
    let old: Vec<_> =
        hashes(&std::fs::read_to_string(paths::CLUSTER_CA).unwrap_or_default()).collect();
    let is_known =
        old.is_empty() || hashes(&access.cluster.connection.ca).any(|hash| old.contains(&hash));
    if !has_pods || is_known || access.node().is_some() {
        return Ok(());
    }
    Err(Problem::new(
        "this is not the cluster that the machine has joined",
        "it has another CA and no such Node, and kubelet would delete the old cluster's pods with their local data",
        "If those can go, add --new-identity.",
    ))
}

/// Gives kubelet the discovered client certificate, if it has another, and then says so.
pub async fn hand_over(context: &HostContext) -> Result<bool> {
    let Some(client_cert) = &context.access()?.client_cert else { return Ok(false) };
    let is_new = !client_cert.is_kubelets();
    if is_new {
        let owe = |ledger: &mut model::ledger::Ledger| {
            ledger.restarts_owed.insert(paths::KUBELET_UNIT.into());
        };
        context.ledger.update(owe).await?;
    }
    client_cert.put_in_force().map(|()| is_new)
}

/// Trades a certificate that is due for renewal for a new one. kubelet takes that up with no restart, when it next runs
/// `nodegraft token`.
pub async fn renew(access: &ClusterAccess, history: &mut History) -> Result<Option<ClientCert>> {
    if access.snapshot.is_err()
        || !access.client_cert.as_ref().is_some_and(ClientCert::needs_renewal)
    {
        return Ok(None);
    }
    // Each try leaves a request in the cluster.
    let is_recent = |at: &Timestamp| (*at..*at + RETRY).contains(&Timestamp::now());
    if let Some((_, problem)) = history.unrenewed.clone().filter(|(at, _)| is_recent(at)) {
        return Err(problem);
    }
    let client_cert =
        request_certificate(&access.api, &access.identity.profile().node_name, BIND_NODES).await;
    history.unrenewed =
        client_cert.as_ref().err().map(|problem| (Timestamp::now(), problem.clone()));
    let client_cert = client_cert?;
    client_cert.put_in_force()?;
    tracing::info!("renewed the node's certificate");
    Ok(Some(client_cert))
}

/// For a node that has joined with a token, and cannot authenticate any more.
pub fn expired_certificate(access: &ClusterAccess) -> Option<Problem> {
    let identity = Some(&access.identity).filter(|identity| !identity.uses_iam())?;
    let cause = match ClientCert::latest(&identity.profile().node_name) {
        Some((_, until)) if until > Timestamp::now() => return None,
        Some((_, until)) => format!("its certificate expired at {until}"),
        None => "its certificate is gone".into(),
    };
    Some(Problem::new("the node needs a fresh bootstrap token", cause, NEW_TOKEN))
}
