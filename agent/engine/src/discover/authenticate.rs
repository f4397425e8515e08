//! Gets the cluster to accept the node's identity, before the machine is changed.

use identity::Identity;
use model::Result;
use model::config::Config;
use net::Http;

use super::discovered::Mode;
use super::{eks, kubeadm};
use crate::state::ClusterAccess;

/// `None` in a dry run, if the node would first have to ask for a certificate.
pub async fn authenticate(
    http: &Http,
    identity: Identity,
    config: &Config,
    mode: Mode,
) -> Result<Option<ClusterAccess>> {
    match config.provider.bootstrap() {
        Some(settings) => kubeadm::authenticate(identity, config, settings, mode).await,
        None => eks::authenticate(http, identity, config, mode).await.map(Some),
    }
}
