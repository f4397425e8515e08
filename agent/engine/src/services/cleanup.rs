//! Removes what a component's software has left at run time.

use std::path::Path;

use artifacts::files;
use host::{iptables, kernel, mounts, remove_tree, tunnel, units};
use model::Result;
use model::components::Cleanup;

use super::self_test;

pub async fn run(cleanup: &Cleanup) -> Result<()> {
    match cleanup {
        Cleanup::Unit(unit) => {
            units::disable(unit)?;
            units::stop(unit).await?;
        }
        Cleanup::File(path) => files::remove(path)?,
        Cleanup::Tree(directory) => remove_tree(directory)?,
        Cleanup::Entries { directory, chosen } => remove_tree::clear(directory, chosen)?,
        Cleanup::EmptyDirectory(directory) => remove_tree::remove_if_empty(directory),
        Cleanup::MountsBelow(directory) => mounts::unmount_below(directory).await?,
        Cleanup::KubernetesRules => iptables::remove_kubernetes_rules().await?,
        Cleanup::Tables(names) => host::nftables::remove_tables(names).await?,
        Cleanup::SelfTest => warn_on_failure(self_test::wait_and_remove_leftovers().await),
        Cleanup::Tunnel => tunnel::remove_node().await?,
        Cleanup::BridgeFiltering => warn_on_failure(kernel::unload_bridge_filter().await),
        Cleanup::GpuDriver => host::nvidia::unload_driver().await,
    }
    Ok(())
}

/// For a step of a revert that must not hold up the rest, mostly because the next boot sees to it.
pub fn warn_on_failure(result: Result<()>) {
    if let Err(problem) = result {
        tracing::warn!("{}", problem.one_line());
    }
}

/// A link or a mount in the directory's place is its owner's work, and may lead to anything.
fn remove_tree(directory: &Path) -> Result<()> {
    if directory.is_symlink() || !remove_tree::remove(directory)? {
        tracing::warn!("leaving {}, which is a link or holds a mount", directory.display());
    }
    Ok(())
}
