//! Removes what a self-test that was cut off has left.

use firewall::test_port;
use host::images::{self, test_container};
use model::Result;

pub async fn remove_leftovers() -> Result<()> {
    if let Some(config) = test_port::plugin_config() {
        test_port::disconnect_earlier(&config).await?;
    }
    if images::health().await.is_ok() {
        test_container::remove(&test_container::settings()).await?;
    }
    Ok(())
}
