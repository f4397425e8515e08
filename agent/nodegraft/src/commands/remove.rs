use fleet::retire::{RetireOptions, retire};

use crate::cli::Remove;
use crate::console::Console;
use crate::failure::Failure;

pub async fn run(arguments: Remove) -> Result<(), Failure> {
    let Some(name) = &arguments.node else {
        return super::hosts::remove(&arguments.ssh, arguments.binaries, arguments.uninstall).await;
    };
    let options = RetireOptions {
        name,
        kubeconfig: arguments.cluster.kubeconfig.as_deref(),
        context: arguments.cluster.context,
        profile: arguments.profile.as_deref(),
        region: arguments.region.as_deref(),
    };
    Ok(retire(options, &crate::platform::proxy(), &Console).await?)
}
