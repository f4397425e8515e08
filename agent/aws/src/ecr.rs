//! Registry credentials from ECR.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use model::{Problem, Secret};
use net::Http;
use serde::Deserialize;
use serde_json::json;

use crate::signing::{self, Scope};
use crate::{Credentials, Error, transport};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenResponse {
    authorization_data: Vec<AuthorizationData>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AuthorizationData {
    authorization_token: Secret,
    #[serde(deserialize_with = "crate::credentials::epoch_seconds")]
    expires_at: Timestamp,
}

/// Credentials for the registries of one region.
pub struct Authorization {
    pub username: String,
    pub password: Secret,
    pub expires: Timestamp,
}

pub async fn authorize(
    http: &Http,
    region: &str,
    credentials: &Credentials,
) -> Result<Authorization, Error> {
    let signed = || {
        let target = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken";
        let request = transport::json_request("api.ecr", region, target, &json!({}))?;
        signing::with_role(request, Scope { service: "ecr", region }, credentials)
    };
    let reply: TokenResponse = transport::call(http, "ecr:GetAuthorizationToken", signed).await?;
    let read = |authorization: &AuthorizationData| {
        let pair = BASE64_STANDARD.decode(authorization.authorization_token.expose()).ok()?;
        let (username, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
        Some(Authorization {
            username: username.into(),
            password: Secret::new(password),
            expires: authorization.expires_at,
        })
    };
    reply.authorization_data.first().and_then(read).ok_or_else(|| {
        Problem::new(
            "cannot get credentials for ECR",
            "its reply holds none",
            "Try again in a few minutes.",
        )
        .into()
    })
}
