//! `nodegraft controller`: the NodeGroup controller by itself, for a cluster that has no hub.

use std::net::SocketAddr;

use cluster::overlay_peers::HubClient;
use controller::GroupController;
use host::metrics::Exposition;
use model::Problem;

use crate::failure::Failure;

pub async fn run(kubeconfig: Option<&str>, listen: Option<SocketAddr>) -> Result<(), Failure> {
    let stop = artifacts::signals::stop_requested()?;
    let cluster = HubClient::open(kubeconfig, None, &host::proxy::configured(None)).await;
    let cluster = cluster.map_err(|problem| {
        Problem::new(
            "the controller has no usable credentials for the cluster",
            problem.cause,
            "Run it in a pod as the service account nodegraft-controller, or give a working --kubeconfig.",
        )
    })?;
    let controller = GroupController::with_unique_name(cluster.client, &host::detect::hostname());
    let metrics = async || {
        let mut metrics = Exposition::default();
        hub::add_group_metrics(&controller, &mut metrics);
        metrics
    };
    tracing::info!("watching the NodeGroups of {}", cluster.endpoint);
    tokio::select! {
        () = controller.run() => {}
        () = host::metrics::serve(listen, metrics) => {}
        () = stop => {}
    }
    controller.resign().await;
    Ok(())
}
