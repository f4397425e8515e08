//! Runs the AWS SDK over nodegraft's own HTTP client.

use std::time::SystemTime;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::{ConnectorError, SdkError};
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use model::Problem;
use net::Http;

use crate::error::{Error, Refusal, check_clock};
use crate::transport::{MAX_REPLY, malformed};

/// Builds a client of one SDK crate. Retries are ours, so that all calls share one policy.
macro_rules! client {
    ($sdk:ident, $http:expr, $region:expr, $credentials:expr) => {{
        let named = $crate::endpoint::named(stringify!($sdk).trim_start_matches("aws_sdk_"))?;
        let mut settings = $sdk::Config::builder();
        settings.set_endpoint_url(named.map(|host| format!("https://{host}")));
        $sdk::Client::from_conf(
            settings
                .behavior_version($sdk::config::BehaviorVersion::latest())
                .region($sdk::config::Region::new($region.to_owned()))
                .credentials_provider($credentials.for_sdk())
                .http_client($crate::sdk::http_client($http))
                .retry_config($sdk::config::retry::RetryConfig::disabled())
                .build(),
        )
    }};
}
pub(crate) use client;

pub fn http_client(http: &Http) -> SharedHttpClient {
    let connector = SharedHttpConnector::new(Connector(http.clone()));
    http_client_fn(move |_, _| connector.clone())
}

#[derive(Debug)]
struct Connector(Http);

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let http = self.0.clone();
        HttpConnectorFuture::new(async move {
            exchange(&http, request)
                .await
                .map_err(|problem| ConnectorError::other(problem.into(), None))
        })
    }
}

async fn exchange(http: &Http, request: HttpRequest) -> Result<HttpResponse, Problem> {
    let request = request.try_into_http1x().map_err(malformed)?;
    let request = request.map(|body| body.bytes().unwrap_or_default().to_vec());
    let response = http.execute(request.try_into().map_err(malformed)?).await?;
    // STS accepts more skew than the other services, so its success does not clear the clock.
    check_clock(
        response.headers().get("date").and_then(|date| date.to_str().ok()),
        SystemTime::now(),
    )?;
    let status = response.status();
    let headers = response.headers().clone();
    let mut reply =
        HttpResponse::new(status.into(), SdkBody::from(net::body(response, MAX_REPLY).await?));
    *reply.headers_mut() = headers.try_into().map_err(malformed)?;
    Ok(reply)
}

pub fn error<E>(action: &'static str, error: &SdkError<E, HttpResponse>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    if let Some(response) = error.raw_response() {
        let code = error.code().unwrap_or_default();
        let message = error.message().unwrap_or_default();
        return Error::Refused(Refusal::new(action, response.status().as_u16(), code, message));
    }
    let first: &(dyn std::error::Error + 'static) = error;
    let causes: Vec<_> = std::iter::successors(Some(first), |cause| cause.source()).collect();
    let ours = causes.iter().find_map(|cause| cause.downcast_ref::<Problem>()).cloned();
    Error::Failed(ours.unwrap_or_else(|| malformed(causes[causes.len() - 1])))
}
