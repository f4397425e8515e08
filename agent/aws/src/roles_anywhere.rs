//! IAM Roles Anywhere's CreateSession, which the public SDK lacks.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use model::Secret;
use model::config::RolesAnywhere;
use net::Http;
use serde::Deserialize;
use serde_json::json;

use crate::signing::{self, Scope, encode};
use crate::x509::Signer;
use crate::{Credentials, Error, transport};

/// Every role allows an hour. A profile may grant less.
const SESSION_SECONDS: u32 = 3600;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CreateSessionResponse {
    credential_set: [CredentialSet; 1],
}

#[derive(Deserialize)]
struct CredentialSet {
    credentials: Issued,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Issued {
    access_key_id: String,
    secret_access_key: Secret,
    session_token: Secret,
    expiration: Timestamp,
}

/// The session takes the node's name, from which EKS makes its Kubernetes user name.
pub async fn create_session(
    http: &Http,
    settings: &RolesAnywhere,
    signer: &Signer,
) -> Result<Credentials, Error> {
    let host = crate::endpoint::host("rolesanywhere", &settings.region)?;
    let path = format!(
        "/sessions?profileArn={}&roleArn={}&trustAnchorArn={}",
        encode(&settings.profile_arn),
        encode(&settings.role_arn),
        encode(&settings.trust_anchor_arn)
    );
    let body = json!({"durationSeconds": SESSION_SECONDS, "roleSessionName": settings.node_name});
    let leaf = BASE64_STANDARD.encode(&signer.leaf.der);
    let chain = signer
        .chain
        .iter()
        .map(|issuer| BASE64_STANDARD.encode(&issuer.der))
        .collect::<Vec<_>>()
        .join(",");
    let mut headers = vec![("content-type", "application/json"), ("x-amz-x509", &leaf)];
    if !chain.is_empty() {
        headers.push(("x-amz-x509-chain", &chain));
    }
    let signed = || {
        let request = transport::request(
            http::Method::POST,
            &host,
            &path,
            &headers,
            body.to_string().into(),
        )?;
        let scope = Scope { service: "rolesanywhere", region: &settings.region };
        signing::with_key(request, scope, signer.algorithm(), &signer.leaf.serial, |text| {
            signer.sign(text)
        })
    };
    let CreateSessionResponse { credential_set: [CredentialSet { credentials }] } =
        transport::call(http, "rolesanywhere:CreateSession", signed).await?;
    Ok(Credentials {
        access_key_id: credentials.access_key_id,
        secret_access_key: credentials.secret_access_key,
        session_token: credentials.session_token,
        expires: credentials.expiration,
    })
}
