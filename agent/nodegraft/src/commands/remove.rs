use fleet::retire::{RetireOptions, retire};

use crate::cli::Remove;
use crate::console::Console;
use crate::failure::Failure;

pub async fn run(arguments: Remove) -> Result<(), Failure> {
    let Remove { node, cluster, region, ssh, binaries, uninstall } = arguments;
    let mut cluster = cluster.choice();
    cluster.region = cluster.region.or(region);
    let Some(name) = &node else {
        return super::hosts::remove(&ssh, &cluster, binaries, uninstall).await;
    };
    Ok(retire(RetireOptions { name, cluster }, &crate::platform::proxy(), &Console).await?)
}
