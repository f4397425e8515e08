//! The node's identity, and its client for the API server.

use std::sync::Arc;

use cluster::{Node, NodeClient, TokenSource};
use futures::FutureExt;
use identity::Identity;
use identity::certificate::ClientCert;
use model::Result;
use model::cluster::{Cluster, Connection};
use model::ledger::Ledger;
use net::ApiRoute;

use super::cluster_api::NodeSnapshot;
use super::dir::StateDir;
use super::ledger::not_joined;

#[derive(Clone)]
pub struct ClusterAccess {
    pub identity: Arc<Identity>,
    pub api: NodeClient,
    pub cluster: Cluster,
    /// The Node as it was before the reconcile.
    pub snapshot: NodeSnapshot,
    /// The credentials of a node that has joined by a bootstrap token.
    pub client_cert: Option<ClientCert>,
}

impl ClusterAccess {
    pub fn node(&self) -> Option<&Node> {
        self.snapshot.as_ref().ok()?.as_ref()
    }

    pub fn node_name(&self) -> &str {
        &self.identity.profile().node_name
    }
}

/// For the cluster that the machine has joined, or has begun to.
pub fn saved_client(ledger: &Ledger) -> Result<(Arc<Identity>, NodeClient)> {
    let profile = ledger.profile.clone().ok_or_else(not_joined)?;
    let cluster = ledger.cluster.as_ref().ok_or_else(not_joined)?;
    let identity = Arc::new(Identity::of(profile, &host::proxy::saved())?);
    let api = client(&identity, &cluster.connection, None)?;
    Ok((identity, api))
}

pub fn client(
    identity: &Arc<Identity>,
    connection: &Connection,
    route: Option<&ApiRoute>,
) -> Result<NodeClient> {
    let name = &identity.profile().node_name;
    let proxy = &identity.proxy().bypassing(connection, &[]);
    if !identity.uses_iam() {
        let pem = ClientCert::latest(name).map(|(cert, _)| cert.private_pem);
        return NodeClient::new(
            connection,
            route,
            name,
            cluster::ClientAuth::Certificate(pem),
            proxy,
        );
    }
    let signer = identity.clone();
    let tokens: TokenSource = Arc::new(move || {
        let signer = signer.clone();
        async move { Ok(signer.token().await?.bearer) }.boxed()
    });
    NodeClient::new(connection, route, name, cluster::ClientAuth::Tokens(tokens), proxy)
}

impl StateDir {
    /// To the cluster that the machine has joined, or has begun to.
    pub fn connection(&self) -> Option<Connection> {
        Some(self.ledger().ok()?.cluster?.connection)
    }

    pub fn client(&self) -> Result<NodeClient> {
        let (_, api) = saved_client(&self.ledger()?)?;
        Ok(api)
    }
}
