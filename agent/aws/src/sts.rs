//! STS: who the credentials belong to, and the EKS token that lets a cluster ask the same.

use std::time::Duration;

use aws_sigv4::http_request::{SignatureLocation, SigningSettings};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use model::{Problem, Secret, partition};
use net::Http;

use crate::retry::retrying;
use crate::signing::{self, Scope};
use crate::{Credentials, Error, sdk, transport};

/// How long a cluster honours a token, less a minute to spare.
pub const TOKEN_LIFE: Duration = Duration::from_secs(14 * 60);

/// An assumed role, as STS names it.
#[derive(Debug, Clone)]
pub struct Caller {
    pub arn: String,
}

impl Caller {
    /// The role's own ARN, but for its path, which STS leaves out.
    pub fn role_arn(&self) -> String {
        let role = self.arn.rsplit_once('/').map_or(self.arn.as_str(), |(role, _session)| role);
        role.replacen(":sts:", ":iam:", 1).replacen(":assumed-role/", ":role/", 1)
    }

    /// Whether `principal` is this role, under any path.
    pub fn has_role(&self, principal: &str) -> bool {
        let own = self.role_arn();
        own.split('/').next() == principal.split('/').next()
            && own.rsplit('/').next() == principal.rsplit('/').next()
    }
}

pub async fn caller(http: &Http, region: &str, credentials: &Credentials) -> Result<Caller, Error> {
    let client = sdk::client!(aws_sdk_sts, http, region, credentials);
    let attempt = || async {
        let reply = client.get_caller_identity().send().await;
        reply.map_err(|error| sdk::error("sts:GetCallerIdentity", &error))
    };
    Ok(Caller { arn: retrying(attempt).await?.arn.unwrap_or_default() })
}

/// A presigned GetCallerIdentity that is good for one cluster. Making it needs no network.
pub fn eks_token(
    cluster: &str,
    region: &str,
    credentials: &Credentials,
    now: Timestamp,
) -> Result<Secret, Problem> {
    let request = transport::request(
        http::Method::GET,
        &partition::service_host("sts", region),
        "/?Action=GetCallerIdentity&Version=2011-06-15",
        &[("x-k8s-aws-id", cluster)],
        Vec::new(),
    )?;
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(Duration::from_secs(60));
    let signed = signing::with_settings(
        request,
        Scope { service: "sts", region },
        credentials,
        settings,
        now.into(),
    )?;
    Ok(Secret::new(format!(
        "k8s-aws-v1.{}",
        BASE64_URL_SAFE_NO_PAD.encode(signed.uri().to_string())
    )))
}
