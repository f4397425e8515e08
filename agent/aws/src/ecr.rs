//! Registry logins from ECR.

use base64::prelude::{BASE64_STANDARD, Engine};
use host::images::RegistryCredentials;
use host::net::Http;
use jiff::Timestamp;
use model::{Problem, Secret};
use serde::Deserialize;
use serde_json::json;

use crate::signing::{self, Scope};
use crate::{Credentials, Error, transport};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    authorization_data: Vec<Authorization>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Authorization {
    authorization_token: Secret,
    #[serde(deserialize_with = "crate::credentials::epoch_seconds")]
    expires_at: Timestamp,
}

/// A login for the registries of one region, and when it ends.
pub async fn login(
    http: &Http,
    region: &str,
    credentials: &Credentials,
) -> Result<(RegistryCredentials, Timestamp), Error> {
    let signed = || {
        let target = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken";
        let request = transport::json_request("api.ecr", region, target, &json!({}))?;
        signing::with_role(request, Scope { service: "ecr", region }, credentials)
    };
    let reply: Reply = transport::call(http, "ecr:GetAuthorizationToken", signed).await?;
    let read = |authorization: &Authorization| {
        let pair = BASE64_STANDARD.decode(authorization.authorization_token.expose()).ok()?;
        let (username, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
        Some((
            RegistryCredentials { username: username.into(), password: Secret::new(password) },
            authorization.expires_at,
        ))
    };
    reply.authorization_data.first().and_then(read).ok_or_else(|| {
        Problem::new(
            "cannot log in to ECR",
            "its reply holds no login",
            "Try again in a few minutes.",
        )
        .into()
    })
}
