//! Removes what a self-test that was cut off has left.

use std::path::Path;
use std::time::Duration;

use firewall::test_port;
use host::images::{self, test_container};
use host::lock::Lock;
use model::Result;
use tokio::time::timeout;

/// Held for one self-test.
pub const LOCK: &str = "/run/nodegraft/self-test.lock";
/// A test that is stopped or stuck must not hold up an uninstall.
const PATIENCE: Duration = Duration::from_secs(15);

/// Lets a test that is running end first.
pub async fn wait_and_remove_leftovers() -> Result<()> {
    let _lock =
        timeout(PATIENCE, Lock::acquire(Path::new(LOCK), "nodegraft uninstall", |_| {})).await;
    remove_leftovers().await
}

pub async fn remove_leftovers() -> Result<()> {
    if let Some(config) = test_port::plugin_config() {
        test_port::disconnect_earlier(&config).await?;
    }
    if images::health().await.is_ok() {
        test_container::remove(&images::sandbox_settings()).await?;
    }
    Ok(())
}
