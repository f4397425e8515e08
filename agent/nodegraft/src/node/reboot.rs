//! `reboot` on the node itself.

use engine::ops::Platform;
use engine::ops::upgrade::{self, UpgradeOptions};
use fleet::rollout::{NodeUpgrade, UpgradeReport, UpgradeResult};

use crate::cli::Reboot;
use crate::failure::Failure;
use crate::output;

pub async fn run(arguments: Reboot) -> Result<(), Failure> {
    host::accounts::require_root("reboot")?;
    engine::linux::check_is_adopted("reboot")?;
    let machine = super::this_machine(arguments.wait_timeout);
    let options = UpgradeOptions {
        request: None,
        reboot: true,
        turn: None,
        cordon: true,
        evict: true,
        may_delete: arguments.deletions.allowed(),
        timeout: arguments.timeout,
        ready_timeout: arguments.wait_timeout,
    };
    let node = machine.saved_node().await?;
    let name = node.node_name()?;
    let row = if arguments.if_needed && engine::linux::node_state(&node)?.reboot_needed.is_empty() {
        NodeUpgrade::new(name, UpgradeResult::Unchanged, "it needs no reboot")
    } else if arguments.dry_run {
        let planned = upgrade::preview(&machine, &options).await?;
        let row = NodeUpgrade::new(name, UpgradeResult::Planned, planned.summary());
        NodeUpgrade { evictions: Some(planned.evictions), ..row }
    } else {
        upgrade::upgrade(&machine, &options).await?;
        let message = "the daemon uncordons it once it is healthy again";
        NodeUpgrade::new(name, UpgradeResult::Rebooting, message)
    };
    crate::console::finish();
    Ok(output::report(&UpgradeReport { nodes: vec![row] }, arguments.printing.output_format)?)
}
