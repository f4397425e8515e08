//! The part that calls the cluster's Services from the machine's own network.

use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use cluster::ServiceLookup;
use futures::future::select_ok;
use host::interfaces;
use model::health::Outcome;
use model::self_test::{self, Addons, CallFailure, KubeProxy, Part, ServiceCall};
use net::probe::{self, Probe, Question};
use tokio::time::{sleep, timeout};

use super::part_result::PartResult;
use super::subject::Subject;

/// For what the API server is asked about a Service that does not answer.
const API_TIMEOUT: Duration = Duration::from_secs(3);
const MOST_ENDPOINTS: usize = 3;

/// Where the Services answer the machine, for a pod to try the same.
pub struct Answering {
    pub api_server: Option<SocketAddr>,
    pub cluster_dns: Option<SocketAddr>,
}

pub async fn call(to: SocketAddr, question: Question<'_>) -> Result<(), CallFailure> {
    Probe::open(to, question).map_err(probe::failure)?.call().await
}

/// The one that answers first.
pub async fn answering(addresses: &[SocketAddr], question: Question<'_>) -> Option<SocketAddr> {
    if addresses.is_empty() {
        return None;
    }
    let calls =
        addresses.iter().map(|&to| Box::pin(async move { call(to, question).await.map(|()| to) }));
    select_ok(calls).await.ok().map(|(address, _)| address)
}

pub async fn run(subject: &Subject<'_>, ask_after: Duration) -> (PartResult, Answering) {
    let api_service = subject.api_service();
    let to_dns = async {
        let address = subject.dns_service()?;
        let question = Question::Address(&subject.dns.cluster_name);
        Some((address, call_service(subject, address, question, ask_after).await))
    };
    let (api_call, dns) =
        tokio::join!(call_service(subject, api_service, Question::TcpHandshake, ask_after), to_dns);

    let addons = Addons(subject.cluster);
    let dns_outcome = match &dns {
        Some((address, call)) => addons.judge_dns(*address, call),
        None => Outcome::skip("kubelet has no IPv4 address for the cluster's DNS"),
    };
    let is_early = |call: &ServiceCall| matches!(call, ServiceCall::TooEarly(_));
    let result = PartResult {
        part: Part::Host,
        outcomes: vec![
            judge_resolv_conf(&subject.dns.resolv_conf),
            addons.judge_services(api_service, &api_call),
            dns_outcome,
        ],
        is_put_off: is_early(&api_call) || dns.as_ref().is_some_and(|(_, call)| is_early(call)),
    };
    let reached = |address, call: &ServiceCall| match call {
        ServiceCall::Answered => Some(address),
        ServiceCall::TooEarly(endpoint) => *endpoint,
        ServiceCall::NoSuchService | ServiceCall::Failed(..) => None,
    };
    let answering = Answering {
        api_server: reached(api_service, &api_call),
        cluster_dns: dns.and_then(|(address, call)| reached(address, &call)),
    };
    (result, answering)
}

fn judge_resolv_conf(path: &str) -> Outcome {
    let servers = interfaces::all_name_servers_in(path);
    if servers.is_empty() {
        return Outcome::skip("the machine gives pods no name server");
    }
    let checked = self_test::check_name_servers(path, &servers);
    Outcome::of(checked.map(|()| format!("pods can use the name servers in {path}")))
}

/// Ends early where the cluster's own state shows that no answer will come.
async fn call_service(
    subject: &Subject<'_>,
    address: SocketAddr,
    question: Question<'_>,
    ask_after: Duration,
) -> ServiceCall {
    let foreseen = async {
        sleep(ask_after).await;
        match explain(subject, address, question).await {
            Ok(explained) => explained,
            Err(_) => pending().await,
        }
    };
    let failure = tokio::select! {
        biased;
        called = call(address, question) => match called {
            Ok(()) => return ServiceCall::Answered,
            Err(failure) => failure,
        },
        explained = foreseen => return explained,
    };
    // A node that has only just registered may have had no pod of kube-proxy a moment ago.
    match timeout(API_TIMEOUT, explain(subject, address, question)).await.unwrap_or(Err(None)) {
        Ok(explained) => explained,
        Err(kube_proxy) => ServiceCall::Failed(failure, kube_proxy),
    }
}

/// Where nothing says that the Service cannot answer yet, the error is what is known of kube-proxy.
async fn explain(
    subject: &Subject<'_>,
    address: SocketAddr,
    question: Question<'_>,
) -> Result<ServiceCall, Option<KubeProxy>> {
    let api = subject.api;
    let (service, kube_proxy) = tokio::join!(api.service_at(address.ip()), api.kube_proxy());
    // A DNS cache on the node has an address of its own.
    let is_cluster_ip = subject.cluster.connection.service_cidr.contains(&address.ip());
    match (service, kube_proxy.ok()) {
        (Ok(ServiceLookup::Missing), _) if is_cluster_ip => Ok(ServiceCall::NoSuchService),
        (Ok(ServiceLookup::Found { namespace, name }), Some(KubeProxy::Starting)) => {
            let mut endpoints = api.endpoints(&namespace, &name).await.unwrap_or_default();
            endpoints.truncate(MOST_ENDPOINTS);
            Ok(ServiceCall::TooEarly(answering(&endpoints, question).await))
        }
        (_, Some(KubeProxy::Starting)) => Ok(ServiceCall::TooEarly(None)),
        (_, kube_proxy) => Err(kube_proxy),
    }
}
