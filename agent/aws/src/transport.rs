//! Sends the calls that the SDK lacks, and reads AWS's JSON replies and errors.

use std::time::SystemTime;

use model::Problem;
use net::Http;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Refusal, check_clock};
use crate::retry::retrying;

pub const MAX_REPLY: usize = 4 << 20;

pub type Request = http::Request<Vec<u8>>;

/// `path` is already percent-encoded.
pub fn request(
    method: http::Method,
    host: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: Vec<u8>,
) -> Result<Request, Problem> {
    let start = http::Request::builder().method(method).uri(format!("https://{host}{path}"));
    let builder =
        headers.iter().fold(start, |builder, (name, value)| builder.header(*name, *value));
    builder.header("host", host).body(body).map_err(malformed)
}

/// A call in the JSON 1.1 protocol of SSM and ECR.
pub fn json_request(
    service: &str,
    region: &str,
    target: &str,
    body: &Value,
) -> Result<Request, Problem> {
    let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", target)];
    request(
        http::Method::POST,
        &crate::endpoint::host(service, region)?,
        "/",
        &headers,
        body.to_string().into(),
    )
}

pub fn malformed(error: impl std::fmt::Display) -> Problem {
    Problem::new(
        "cannot make a request to AWS",
        error.to_string(),
        "Check the region, names and ARNs.",
    )
}

pub fn unreadable(action: &str) -> Error {
    Error::Failed(Problem::new(
        format!("cannot read AWS's reply to {action}"),
        "it does not have the documented shape",
        "Check that no proxy or captive portal answers in AWS's place.",
    ))
}

pub async fn send<T: DeserializeOwned>(
    http: &Http,
    action: &'static str,
    request: Request,
) -> Result<T, Error> {
    let response = http.execute(request.try_into().map_err(malformed)?).await?;
    let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
    let status = response.status();
    let date = header("date");
    let error_type = header("x-amzn-errortype");
    let body = net::body(response, MAX_REPLY).await?;
    if status.is_success() {
        // The parser's own message is left out, because it can quote credentials.
        return serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map_err(|_| unreadable(action));
    }
    check_clock(date.as_deref(), SystemTime::now())?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let text = |keys: [&str; 2]| keys.iter().find_map(|key| body[key].as_str()).unwrap_or_default();
    let code = error_type.as_deref().unwrap_or(text(["__type", "code"]));
    Err(Error::Refused(Refusal::new(action, status.as_u16(), code, text(["message", "Message"]))))
}

/// Repeats a call that is safe to repeat, signing it anew each time, while its failure is transient.
pub async fn call<T: DeserializeOwned>(
    http: &Http,
    action: &'static str,
    make: impl Fn() -> Result<Request, Problem>,
) -> Result<T, Error> {
    retrying(|| async { send(http, action, make()?).await }).await
}
