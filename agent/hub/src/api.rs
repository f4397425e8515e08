//! The hub's login to the cluster, and how the API's errors read.

use std::time::Duration;

use host::net::Http;
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ApiResource, GroupVersionKind, NotUsed, Object};
use model::{Problem, Result};
use tower::ServiceBuilder;

/// One of our custom resources.
pub type Record<Spec> = Object<Spec, NotUsed>;

pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("nodegraft.io", "v1alpha1", kind))
}

/// With no kubeconfig, the pod's service account logs in.
pub async fn client(kubeconfig: Option<&str>) -> Result<kube::Client> {
    let unusable = |cause: String| {
        let fix = "Set spec.cluster.kubeconfig to a working kubeconfig, or run the hub in a pod.";
        Problem::new("the hub cannot log in to the cluster", cause, fix)
    };
    let config = match kubeconfig {
        None => kube::Config::incluster().map_err(|error| unusable(error.to_string()))?,
        Some(path) => {
            // The parser's own message is left out, because it can quote a credential.
            let file = Kubeconfig::read_from(path)
                .map_err(|_| unusable(format!("{path} is missing or is no kubeconfig")))?;
            let config =
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            config.map_err(|error| unusable(format!("{path}: {error}")))?
        }
    };
    // kube builds its TLS settings on the default provider.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let http = Http::with_tls(
        config.rustls_client_config().map_err(|error| unusable(error.to_string()))?,
    )?;
    let send = move |request: http::Request<kube::client::Body>| {
        let http = http.clone();
        async move {
            let (parts, body) = request.into_parts();
            let request = http.request(parts.method, &parts.uri.to_string()).headers(parts.headers);
            let reply = tokio::time::timeout(
                Duration::from_secs(20),
                http.send(request.body(body.collect_bytes().await?)),
            );
            Ok::<_, tower::BoxError>(http::Response::<reqwest::Body>::from(reply.await??))
        }
    };
    let login = config.auth_layer().map_err(|error| unusable(error.to_string()))?;
    let service =
        ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(login).service_fn(send);
    Ok(kube::Client::new(service, "nodegraft-system"))
}

/// Another writer came first.
pub fn is_conflict(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}

pub fn explain(error: kube::Error) -> Problem {
    const WHAT: &str = "the cluster refused the hub's request";
    match error {
        kube::Error::Api(status) if matches!(status.code, 403 | 404) => Problem::new(
            WHAT,
            status.message.trim().to_owned(),
            "Run `nodegraft hub manifest | kubectl apply -f -`, and log the hub in as the service account \
             nodegraft-hub or a member of the group nodegraft:hubs.",
        ),
        kube::Error::Api(status) if status.code == 401 => {
            Problem::new(WHAT, status.message.clone(), "Renew the hub's credential.")
        }
        kube::Error::Api(status) => {
            Problem::new(WHAT, status.message.clone(), "Try again.").transient()
        }
        kube::Error::Service(error) => match error.downcast::<Problem>() {
            Ok(problem) => problem.during("the hub cannot reach the cluster"),
            Err(error) => {
                Problem::new("the hub cannot reach the cluster", error.to_string(), "Try again.")
                    .transient()
            }
        },
        error => Problem::new(WHAT, error.to_string(), "Try again.").transient(),
    }
}
