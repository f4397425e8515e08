//! What a Service that does not answer the machine says about the cluster's add-ons.

use std::net::SocketAddr;

use super::calls::CallFailure;
use crate::Problem;
use crate::cluster::Cluster;
use crate::findings::Outcome;

/// kube-proxy's pod on this node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum KubeProxy {
    Absent,
    /// Also for its first seconds, in which it writes its rules.
    Starting,
    Running,
    /// With kubelet's message.
    CannotPull(String),
    /// It has had no sandbox for many minutes. This and the next have the pod's name.
    Overdue(String),
    Failing(String),
}

/// A call from the machine to a ClusterIP.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ServiceCall {
    Answered,
    NoSuchService,
    /// kube-proxy is starting. This endpoint of the Service answers, if any does.
    TooEarly(Option<SocketAddr>),
    /// With `None` if the cluster does not tell of kube-proxy.
    Failed(CallFailure, Option<KubeProxy>),
}

/// Cilium's defaults would take over the cloud nodes too, and so the values matter.
pub const INSTALL_CNI: &str = "Add it with `helm install cilium cilium --repo https://helm.cilium.io --namespace kube-system --values cilium.yaml`, and the values in docs/cni.md.";

pub struct Addons<'a>(pub &'a Cluster);

const TOO_EARLY: &str = "kube-proxy is still starting, so the daemon checks this later";

impl Addons<'_> {
    /// `name` is EKS's and kubeadm's alike.
    fn install(&self, name: &str) -> String {
        let Cluster { name: cluster, region, kubeadm, .. } = self.0;
        match kubeadm {
            Some(_) => {
                format!("Add it with `kubeadm init phase addon {name}` on the control plane.")
            }
            None => format!(
                "Add it with `aws eks create-addon --region {region} --cluster-name {cluster} --addon-name {name}`."
            ),
        }
    }

    pub fn judge_services(&self, address: SocketAddr, call: &ServiceCall) -> Outcome {
        let what = "Services do not work on this node";
        let (failure, kube_proxy) = match call {
            ServiceCall::Answered => {
                return Outcome::pass(format!("the kubernetes Service answers at {address}"));
            }
            ServiceCall::TooEarly(_) => return Outcome::skip(TOO_EARLY),
            ServiceCall::NoSuchService => {
                return Outcome::Warn(Problem::new(
                    "the node has the wrong Service CIDR",
                    format!("no Service has its first address, {}", address.ip()),
                    "Correct spec.cluster.cidr, and run `nodegraft init`.",
                ));
            }
            ServiceCall::Failed(failure, kube_proxy) => (failure, kube_proxy),
        };
        match kube_proxy {
            Some(KubeProxy::Absent) => Outcome::Warn(Problem::new(
                what,
                "the cluster runs no kube-proxy here, and nothing in its place",
                self.install("kube-proxy"),
            )),
            Some(KubeProxy::CannotPull(message)) => Outcome::Warn(Problem::new(
                what,
                format!("kube-proxy's image cannot be pulled: {message}"),
                "Let this machine reach that registry, or give containerd a mirror.",
            )),
            Some(KubeProxy::Overdue(pod)) => Outcome::Warn(Problem::new(
                what,
                "kube-proxy has not started for many minutes",
                format!("`kubectl -n kube-system describe pod {pod}` says why."),
            )),
            Some(KubeProxy::Failing(pod)) => Outcome::Fail(Problem::new(
                what,
                "kube-proxy fails to run on this machine",
                format!("`kubectl -n kube-system logs {pod}` and `describe pod {pod}` say why."),
            )),
            Some(KubeProxy::Running | KubeProxy::Starting) | None => Outcome::Warn(Problem::new(
                "this machine cannot reach the kubernetes Service",
                format!("at {address}, {failure}"),
                "Let it reach the addresses in `kubectl get endpoints kubernetes`. On EKS, see the routes and the cluster's security group.",
            )),
        }
    }

    pub fn judge_dns(&self, address: SocketAddr, call: &ServiceCall) -> Outcome {
        match call {
            ServiceCall::Answered => {
                Outcome::pass(format!("the cluster's DNS answers at {address}"))
            }
            ServiceCall::TooEarly(_) => Outcome::skip(TOO_EARLY),
            ServiceCall::NoSuchService => Outcome::Warn(Problem::new(
                "the cluster has no CoreDNS, so pods cannot resolve names",
                format!("no Service has the address {}", address.ip()),
                self.install("coredns"),
            )),
            ServiceCall::Failed(
                _,
                Some(
                    KubeProxy::Absent
                    | KubeProxy::CannotPull(_)
                    | KubeProxy::Overdue(_)
                    | KubeProxy::Failing(_),
                ),
            ) => Outcome::skip("it needs services to pass"),
            ServiceCall::Failed(failure, _) => Outcome::Warn(Problem::new(
                "this machine cannot reach the cluster's DNS",
                format!("at {address}, {failure}"),
                "Check `kubectl -n kube-system get pods -l k8s-app=kube-dns`, and that their nodes admit UDP and TCP 53 from this one and its pods. On EKS, that takes rules in their security group.",
            )),
        }
    }
}
