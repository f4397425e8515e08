//! What `uninstall` does about the identity.

use jiff::Timestamp;
use model::Result;
use net::Http;

use crate::cache::CachedCredentials;
use crate::{credentials_file, lock, ssm, ssm_agent};

/// Ends this machine's SSM registrations, whether or not it ever joined with them.
pub async fn deregister(http: &Http) -> Result<()> {
    let _lock = lock::acquire().await?;
    let cached = CachedCredentials::load()
        .filter(|cached| cached.holds(Timestamp::now(), cached.stale_at()));
    ssm::deregister(http, cached).await?;
    ssm_agent::deregister(http).await
}

/// Puts the shared credentials file back as it was.
pub async fn withdraw_credentials() -> Result<()> {
    let _lock = lock::acquire().await?;
    credentials_file::withdraw()
}
