//! An administrator's own credentials, found as the AWS CLI finds them. The SDK's default chain is
//! not used, because it ends at EC2's metadata address.

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::{
    EnvironmentVariableCredentialsProvider, EnvironmentVariableRegionProvider,
};
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::ProvideCredentials;
use jiff::{SignedDuration, Timestamp};
use model::{Problem, Result, Secret};
use net::Http;
use tokio::sync::Mutex;

use crate::{Credentials, sdk};

const RENEW_BEFORE: SignedDuration = SignedDuration::from_mins(2);

/// The administrator in one region. A command may outlast a session, so each call asks for
/// [`Self::credentials`] anew.
pub struct Session {
    pub http: Http,
    pub region: String,
    profile: Option<String>,
    cached: Mutex<Option<Credentials>>,
}

impl Session {
    pub fn new(http: Http, region: String, profile: Option<String>) -> Self {
        Self { http, region, profile, cached: Mutex::default() }
    }

    pub async fn credentials(&self) -> Result<Credentials> {
        let mut cached = self.cached.lock().await;
        if let Some(held) = &*cached
            && Timestamp::now() + RENEW_BEFORE < held.expires
        {
            return Ok(held.clone());
        }
        let fresh = credentials(&self.http, &self.region, self.profile.as_deref()).await?;
        Ok(cached.insert(fresh).clone())
    }
}

/// That of `AWS_REGION` or `AWS_DEFAULT_REGION`, or else the profile's.
pub async fn region(profile: Option<&str>) -> Option<String> {
    let mut from_file = ProfileFileRegionProvider::builder();
    if let Some(name) = profile {
        from_file = from_file.profile_name(name);
    }
    let chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
    Some(chain.or_else(from_file.build()).region().await?.to_string())
}

/// A named `profile` beats the environment's keys.
pub async fn credentials(http: &Http, region: &str, profile: Option<&str>) -> Result<Credentials> {
    if profile.is_none()
        && let Some(credentials) = from_environment(http, region).await?
    {
        return Ok(credentials);
    }
    let mut builder = ProfileFileCredentialsProvider::builder().configure(&settings(http, region));
    if let Some(name) = profile {
        builder = builder.profile_name(name);
    }
    provide(builder.build()).await
}

fn settings(http: &Http, region: &str) -> ProviderConfig {
    ProviderConfig::without_region()
        .with_region(Some(Region::new(region.to_owned())))
        .with_behavior_version(Some(BehaviorVersion::latest()))
        .with_http_client(sdk::http_client(http))
}

async fn provide(provider: impl ProvideCredentials) -> Result<Credentials> {
    provider.provide_credentials().await.map(from_sdk).map_err(|error| {
        let first: &(dyn std::error::Error + 'static) = &error;
        let last = std::iter::successors(Some(first), |cause| cause.source()).last();
        Problem::new(
            "there are no AWS credentials",
            last.unwrap_or(first).to_string().lines().next().unwrap_or_default(),
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, name a --profile, or run `aws sso login`. \
             After `aws login`, take them from `aws configure export-credentials --format env`.",
        )
    })
}

/// Keys, a web identity or a container's endpoint, whichever the variables name first.
pub async fn from_environment(http: &Http, region: &str) -> Result<Option<Credentials>> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if let Ok(keys) = provide(EnvironmentVariableCredentialsProvider::new()).await {
        return Ok(Some(keys));
    }
    if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") {
        let builder = WebIdentityTokenCredentialsProvider::builder();
        return provide(builder.configure(&settings(http, region)).build()).await.map(Some);
    }
    if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI")
        || is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    {
        let settings = settings(&Http::local()?, region);
        return provide(EcsCredentialsProvider::builder().configure(&settings).build())
            .await
            .map(Some);
    }
    Ok(None)
}

fn from_sdk(found: aws_credential_types::Credentials) -> Credentials {
    Credentials {
        access_key_id: found.access_key_id().into(),
        secret_access_key: Secret::new(found.secret_access_key()),
        session_token: Secret::new(found.session_token().unwrap_or_default()),
        expires: found.expiry().and_then(|time| time.try_into().ok()).unwrap_or(Timestamp::MAX),
    }
}
