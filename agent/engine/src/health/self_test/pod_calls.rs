//! The part that calls from the built-in pod network what has just answered the machine.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use firewall::test_port::{self, TestPort};
use host::netlink::conntrack;
use host::{images, interfaces};
use model::Problem;
use model::config::Artifacts;
use model::firewall::FirewallSettings;
use model::health::{Outcome, Verdict};
use model::resource::Snat;
use model::self_test::{self, CONTAINER_NAME, Destination, Part, PodCall, PodPath};
use net::probe::{self, Probe, Question};
use serde_json::Value;
use tokio::time::timeout;

use super::host_calls::{self, Answering};
use super::part_result::PartResult;
use super::subject::Subject;

/// On a closed network, names may not resolve either.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);

struct PodNetwork<'a> {
    settings: &'a FirewallSettings,
    path: PodPath,
    plugin_config: Value,
}

/// The host's part, and then the pod's.
pub async fn run_with_host(subject: &Subject<'_>, ask_after: Duration) -> [PartResult; 2] {
    let network = match pod_network(subject).await {
        Ok(network) => network,
        Err(skipped) => return [host_calls::run(subject, ask_after).await.0, skipped],
    };
    let connect = async {
        test_port::disconnect_earlier(&network.plugin_config).await?;
        test_port::connect(&network.plugin_config).await
    };
    let ((on_host, answering), port, outside, name_server) = tokio::join!(
        host_calls::run(subject, ask_after),
        connect,
        outside_host(subject, network.settings),
        name_server(subject),
    );
    let mut result = PartResult::skipped(Part::Pod, "it needs pod-network to pass");
    match &port {
        Ok(port) => {
            let caller = Caller { port, path: network.path };
            result.outcomes = caller.call_all(subject, &answering, outside, name_server).await;
            if let Some(problem) = ipv6_only(&subject.dns.resolv_conf) {
                result.outcomes[3] = Outcome::Warn(problem);
            }
            result.is_put_off = on_host.is_put_off;
        }
        Err(problem) => result.outcomes[0] = Outcome::Fail(problem.clone()),
    }
    if let Err(problem) = test_port::disconnect(&network.plugin_config, port.ok()).await
        && result.outcomes[0].verdict() != Verdict::Fail
    {
        result.outcomes[0] = Outcome::Fail(problem);
    }
    [on_host, result]
}

async fn pod_network<'a>(subject: &'a Subject<'_>) -> Result<PodNetwork<'a>, PartResult> {
    let builtin =
        subject.firewall.as_ref().and_then(|settings| Some((settings, settings.pod_cidr?)));
    let Some((settings, pod_cidr)) = builtin else {
        return Err(PartResult::skipped(Part::Pod, "the node has another CNI"));
    };
    let is_served = firewall::control::status().await.is_ok();
    let (Some(plugin_config), true) = (test_port::plugin_config(), is_served) else {
        return Err(PartResult::put_off(Part::Pod, "it needs the pod network to be in place"));
    };
    // Release 0.1 has reserved none.
    let reserved = self_test::reserved_address(pod_cidr);
    let holder = reserved.and_then(|address| host::tunnel::reservations().remove(&address));
    if holder.is_some_and(|sandbox| sandbox != CONTAINER_NAME) {
        return Err(PartResult::skipped(Part::Pod, "a pod has the self-test's address"));
    }
    let path = PodPath {
        pod_cidr,
        masquerades: settings.snat != Snat::Disabled,
        is_restricted: subject.has_deliberate_denial,
    };
    Ok(PodNetwork { settings, path, plugin_config })
}

/// One of the servers that the node uses anyway, which answers it and is not behind the tunnel.
async fn outside_host(subject: &Subject<'_>, settings: &FirewallSettings) -> Option<SocketAddr> {
    let connection = &subject.cluster.connection;
    let (api_host, api_port) = connection.host_and_port();
    let mut servers = crate::discover::enrolment::known_hubs(&subject.config.hubs);
    servers.push(format!("{api_host}:{api_port}"));
    if !matches!(subject.config.artifacts, Artifacts::Bundle(_))
        && let Some(image) = images::sandbox_settings().pause_image
        && let Some((registry, _)) = image.split_once('/')
    {
        servers.push(if registry.contains(':') {
            registry.into()
        } else {
            format!("{registry}:443")
        });
    }
    let is_outside = |address: &SocketAddr| {
        let IpAddr::V4(address) = address.ip() else { return false };
        let mut inside = settings.overlay_cidrs.iter().chain(&settings.gateway_networks);
        let is_own =
            interfaces::networks().into_iter().flatten().any(|(_, own)| own.addr() == address);
        !is_own
            && !address.is_loopback()
            && !connection.resolved().contains(&address)
            && !inside.any(|network| network.contains(&address))
    };
    let proxy = host::proxy::saved();
    let search = async {
        for server in servers {
            let dialled = proxy.address_for(&format!("https://{server}")).unwrap_or(server);
            let mut addresses = net::resolve_with_port(&dialled).await.unwrap_or_default();
            addresses.retain(is_outside);
            addresses.truncate(1);
            if let Some(address) = host_calls::answering(&addresses, Question::TcpHandshake).await {
                return Some(address);
            }
        }
        None
    };
    timeout(SEARCH_TIMEOUT, search).await.ok()?
}

fn ipv6_only(resolv_conf: &str) -> Option<Problem> {
    let servers = self_test::pods_name_servers(&interfaces::all_name_servers_in(resolv_conf));
    (!servers.is_empty() && servers.iter().all(IpAddr::is_ipv6)).then(|| {
        Problem::new(
            "pods cannot reach this machine's name server",
            format!(
                "{resolv_conf} lists only IPv6 addresses, and the built-in network has only IPv4"
            ),
            "Add a name server that has an IPv4 address.",
        )
    })
}

/// It asks for a name that the machine looks up anyway.
async fn name_server(subject: &Subject<'_>) -> Option<SocketAddr> {
    let listed = interfaces::all_name_servers_in(&subject.dns.resolv_conf);
    let usable = self_test::pods_name_servers(&listed).into_iter().filter(IpAddr::is_ipv4);
    let servers = Vec::from_iter(usable.map(|server| SocketAddr::new(server, 53)));
    let (name, _) = subject.cluster.connection.host_and_port();
    host_calls::answering(&servers, Question::Lookup(&name)).await
}

struct Caller<'a> {
    port: &'a TestPort,
    path: PodPath,
}

impl Caller<'_> {
    async fn call_all(
        &self,
        subject: &Subject<'_>,
        answering: &Answering,
        outside: Option<SocketAddr>,
        name_server: Option<SocketAddr>,
    ) -> Vec<Outcome> {
        let (api_host, _) = subject.cluster.connection.host_and_port();
        let in_cluster = Question::Address(&subject.dns.cluster_name);
        let calls = [
            self.judge(Destination::Outside, outside, Question::TcpHandshake),
            self.judge(Destination::ApiServer, answering.api_server, Question::TcpHandshake),
            self.judge(Destination::ClusterDns, answering.cluster_dns, in_cluster),
            self.judge(Destination::NameServer, name_server, Question::Lookup(&api_host)),
        ];
        futures::future::join_all(calls).await
    }

    async fn judge(
        &self,
        destination: Destination,
        address: Option<SocketAddr>,
        question: Question<'_>,
    ) -> Outcome {
        let unreached =
            || Outcome::skip(format!("the machine itself does not reach {destination}"));
        let Some(address) = address else { return unreached() };
        let first = self.call(destination, address, question).await.judge(&self.path);
        if first.verdict() != Verdict::Fail {
            return first;
        }
        // The server may have gone meanwhile, or a rule may have been changing.
        if host_calls::call(address, question).await.is_err() {
            return unreached();
        }
        self.call(destination, address, question).await.judge(&self.path)
    }

    async fn call(
        &self,
        destination: Destination,
        address: SocketAddr,
        question: Question<'_>,
    ) -> PodCall {
        let opened = self.port.namespace.enter(|| Probe::open(address, question));
        let port = opened.as_ref().ok().and_then(Probe::source_port);
        let result = async { opened.map_err(probe::failure)?.call().await }.await;
        let mut trace = None;
        if let (Err(_), Some(port), SocketAddr::V4(to)) = (&result, port, address) {
            let from = SocketAddrV4::new(self.port.address, port);
            trace = artifacts::blocking(move || conntrack::trace(from, to)).await.ok();
        }
        PodCall { destination, address, result, trace }
    }
}
