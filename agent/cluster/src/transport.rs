//! Runs the Kubernetes client over nodegraft's own HTTP client.

use host::net::Http;
use model::cluster::Connection;
use model::{Problem, Result};

use crate::Tokens;

pub fn client(connection: &Connection, tokens: Tokens) -> Result<kube::Client> {
    let (http, endpoint) = (Http::for_cluster(&connection.ca)?, connection.endpoint.clone());
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let (http, endpoint, tokens) = (http.clone(), endpoint.clone(), tokens.clone());
        async move {
            let (parts, body) = request.into_parts();
            let body = body.collect_bytes().await.map_err(|error| {
                Problem::new(
                    "cannot make a request to the API server",
                    error.to_string(),
                    "Try again.",
                )
            })?;
            let request = http.request(parts.method, &format!("{endpoint}{}", parts.uri));
            let request =
                request.headers(parts.headers).bearer_auth(tokens().await?.expose()).body(body);
            http.send(request).await.map(http::Response::<reqwest::Body>::from)
        }
    });
    Ok(kube::Client::new(service, "default"))
}
