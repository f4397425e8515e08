use fleet::access::ClusterChoice;
use fleet::retire::{RetireOptions, retire};

use crate::cli::Remove;
use crate::console::Console;
use crate::failure::Failure;

pub async fn run(arguments: Remove) -> Result<(), Failure> {
    let Some(name) = &arguments.node else {
        return super::hosts::remove(&arguments.ssh, arguments.binaries, arguments.uninstall).await;
    };
    let cluster = ClusterChoice {
        cluster: None,
        kubeconfig: arguments.cluster.kubeconfig,
        context: arguments.cluster.context,
        profile: arguments.profile,
        region: arguments.region,
    };
    let options = RetireOptions { name, cluster };
    Ok(retire(options, &crate::platform::proxy(), &Console).await?)
}
