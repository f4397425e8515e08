//! Which cluster a host has joined, if any.

use jiff::Timestamp;
use model::config::{JoinTarget, TargetCluster};
use model::profile::{AuthMethod, Profile};
use model::{Result, Secret, paths};
use pki::Certificate;

use crate::ssh::SshClient;
use crate::terminal::printable_line;

#[derive(Debug, Default)]
pub struct Membership {
    pub host_name: String,
    pub machine_id: String,
    /// It is saved once the cluster has accepted the node.
    pub profile: Option<Profile>,
    pub config: Option<Secret>,
    /// The cluster's, in PEM.
    pub ca: String,
    /// When the client certificate that a bootstrap token has got it ends.
    pub certificate_ends: Option<Timestamp>,
}

impl Membership {
    pub async fn of(ssh: &SshClient) -> Result<Self> {
        let read = |path| format!("cat {path}");
        let [host_name, machine_id, profile, config, ca, certificate] = ssh
            .outputs([
                "uname -n".into(),
                read("/etc/machine-id"),
                read(paths::PROFILE),
                read(paths::CONFIG),
                read(paths::CLUSTER_CA),
                // Its key stays on the host.
                format!(
                    "sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/p' {}",
                    paths::CLIENT_CERTIFICATE
                ),
            ])
            .await?;
        Ok(Self {
            host_name: printable_line(host_name.trim()),
            machine_id: machine_id.trim().into(),
            profile: serde_json::from_str(&profile).ok(),
            config: (!config.is_empty()).then(|| Secret::new(config)),
            ca,
            certificate_ends: Certificate::first_in(&certificate).map(|leaf| leaf.not_after),
        })
    }

    /// Whether its cluster has this CA too. Names say less: they recur in other accounts.
    pub fn shares_ca(&self, ca: &str) -> bool {
        pki::share_a_key(&self.ca, ca)
    }

    pub fn is_in_another_cluster(&self, target: &JoinTarget) -> bool {
        let Some(profile) = &self.profile else { return false };
        match &target.cluster {
            _ if !self.ca.is_empty() => !self.shares_ca(&target.ca),
            // Its join was cut off before it had the CA.
            TargetCluster::Eks { name, region } => {
                (&profile.cluster, &profile.region) != (name, region)
            }
            TargetCluster::Other { .. } => !profile.region.is_empty(),
        }
    }

    /// Whether it can go on without a new credential.
    pub fn has_identity(&self, now: Timestamp) -> bool {
        self.profile.as_ref().is_some_and(|profile| {
            profile.auth_method != AuthMethod::Certificate
                || self.certificate_ends.is_some_and(|end| now < end)
        })
    }
}
