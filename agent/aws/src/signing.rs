//! Signature Version 4, with a role's secret or with a private key.

use std::time::SystemTime;

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use http::HeaderValue;
use jiff::Timestamp;
use model::{Digest, Problem, Result};

use crate::Credentials;
use crate::transport::{Request, malformed};

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub service: &'a str,
    pub region: &'a str,
}

pub fn with_role(request: Request, scope: Scope<'_>, credentials: &Credentials) -> Result<Request> {
    with_settings(request, scope, credentials, SigningSettings::default(), SystemTime::now())
}

pub fn with_settings(
    request: Request,
    scope: Scope<'_>,
    credentials: &Credentials,
    settings: SigningSettings,
    now: SystemTime,
) -> Result<Request> {
    let payload = SignableBody::Precomputed(Digest::of(request.body()).as_str().into());
    signed(request, payload, scope, credentials, settings, now)
}

/// As S3 wants a presigned URL.
pub fn without_payload(
    request: Request,
    scope: Scope<'_>,
    credentials: &Credentials,
    settings: SigningSettings,
) -> Result<Request> {
    signed(request, SignableBody::UnsignedPayload, scope, credentials, settings, SystemTime::now())
}

fn signed(
    mut request: Request,
    payload: SignableBody<'_>,
    scope: Scope<'_>,
    credentials: &Credentials,
    settings: SigningSettings,
    now: SystemTime,
) -> Result<Request> {
    let identity = credentials.for_sdk().into();
    let parameters = v4::SigningParams::builder()
        .identity(&identity)
        .region(scope.region)
        .name(scope.service)
        .time(now)
        .settings(settings)
        .build()
        .map_err(malformed)?;
    let headers = request.headers().iter();
    let signable = SignableRequest::new(
        request.method().as_str(),
        request.uri().to_string(),
        headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap_or_default())),
        payload,
    );
    let signed = sign(signable.map_err(malformed)?, &parameters.into()).map_err(malformed)?;
    signed.into_parts().0.apply_to_request_http1x(&mut request);
    Ok(request)
}

/// SSM's and Roles Anywhere's variant, which aws-sigv4 lacks: the usual string to sign, signed by
/// `signature`. It covers every header, and the query must be in canonical form already.
pub fn with_key(
    mut request: Request,
    scope: Scope<'_>,
    algorithm: &str,
    key_id: &str,
    signature: impl FnOnce(&[u8]) -> Result<String>,
) -> Result<Request> {
    let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    request.headers_mut().insert("x-amz-date", header(&time)?);
    let mut headers: Vec<(&str, &str)> = request
        .headers()
        .iter()
        .map(|(name, value)| (name.as_str(), value.to_str().unwrap_or_default()))
        .collect();
    headers.sort_unstable();
    let names = headers.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
    let lines: String = headers.iter().flat_map(|(name, value)| [name, ":", value, "\n"]).collect();
    let canonical = [
        request.method().as_str(),
        request.uri().path(),
        request.uri().query().unwrap_or_default(),
        &lines,
        &names,
        Digest::of(request.body()).as_str(),
    ]
    .join("\n");
    let scope = format!("{}/{}/{}/aws4_request", &time[..8], scope.region, scope.service);
    let signature = signature(
        [algorithm, &time, &scope, Digest::of(canonical).as_str()].join("\n").as_bytes(),
    )?;
    let authorization = format!(
        "{algorithm} Credential={key_id}/{scope}, SignedHeaders={names}, Signature={signature}"
    );
    request.headers_mut().insert("authorization", header(&authorization)?);
    Ok(request)
}

fn header(text: &str) -> Result<HeaderValue> {
    HeaderValue::from_str(text).map_err(malformed)
}

pub fn encode(text: &str) -> String {
    const RESERVED: percent_encoding::AsciiSet =
        percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    percent_encoding::utf8_percent_encode(text, &RESERVED).to_string()
}

pub fn crypto_failure<E>(_: E) -> Problem {
    Problem::new(
        "cannot sign a request",
        "the cryptography library refused the key",
        "Check the key.",
    )
}
