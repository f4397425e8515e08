//! What both the installation and the removal of a hub begin with.

use cluster::admin::Admin;
use cluster::bootstrap::ApiServer;
use cluster::overlay_peers::{PeerRecords, Records};
use mesh::map::Role;
use model::os::Arch;
use model::{Problem, Result, paths};
use net::ProxyConfig;

use super::files;
use super::settings::Settings;
use super::survey::Survey;
use crate::access::ClusterChoice;
use crate::hub_unit::KUBECONFIG;
use crate::setup::Run;
use crate::ssh::{HostKeyPrompt, SshClient, Target};

pub struct HubHostOptions<'a> {
    pub cluster: &'a ClusterChoice,
    pub proxy: &'a ProxyConfig,
    pub target: &'a Target,
    pub run: &'a Run<'a>,
}

pub struct Session {
    pub admin: Admin,
    pub server: ApiServer,
    pub saved: Option<Settings>,
    /// Those that are enrolled.
    pub peers: PeerRecords,
    pub ssh: SshClient,
    pub arch: Arch,
    pub survey: Survey,
}

impl Session {
    /// Only reads.
    pub async fn open(options: &HubHostOptions<'_>) -> Result<Self> {
        let (admin, server) = options.cluster.api_server(options.proxy).await?;
        let saved = Settings::parse(&admin.hub_settings().await?)?;
        let records = Records::new(admin.client.clone());
        let peers = records.hubs().await?.into_iter().chain(records.nodes().await?).collect();
        let ssh = SshClient::new(options.target).await?;
        let arch = ssh.architecture(&HostKeyPrompt::new(options.run.frontend)).await?;
        let survey = Survey::of(&ssh).await?;
        check_is_ours(&survey, &server)?;
        Ok(Self { admin, server, saved, peers, ssh, arch, survey })
    }

    /// The names of those with this role, except the machine's own hub.
    pub fn others(&self, role: Role) -> Vec<&str> {
        let all = self.peers.iter().filter(|(_, record)| record.spec.role == role);
        all.map(|(name, _)| name.as_str()).filter(|name| *name != self.survey.hub_name).collect()
    }

    /// Whether the cluster knows the hub of this name as this very machine.
    pub fn is_recorded(&self) -> bool {
        let recorded = self.saved.as_ref().and_then(|saved| saved.hubs.get(&self.survey.hub_name));
        recorded == Some(&self.survey.machine_id)
    }
}

/// A hub that somebody else has put there is neither replaced nor removed.
fn check_is_ours(survey: &Survey, server: &ApiServer) -> Result<()> {
    let refuse = |cause: String, fix| Err(Problem::new("that machine has another hub", cause, fix));
    let has_kubeconfig = !survey.kubeconfig_without_token.is_empty();
    if (has_kubeconfig || !survey.config.is_empty()) && !files::is_ours(&survey.config) {
        let path = if has_kubeconfig { KUBECONFIG } else { paths::HUB_CONFIG };
        let fix =
            "Go on managing it by hand. Or stop it, and move its files out of /etc/nodegraft.";
        return refuse(format!("`setup --hub-host` has not written its {path}"), fix);
    }
    let ca = model::cluster::cluster_info_ca(&survey.kubeconfig_without_token);
    if ca.is_some_and(|ca| !pki::share_a_key(&ca, &server.ca)) {
        return refuse(
            format!("its {} is for a cluster with another CA", KUBECONFIG),
            "Name that cluster's kubeconfig. If that cluster is gone, or its CA has changed, delete the file.",
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use model::Secret;

    use super::*;

    #[test]
    fn only_our_own_hub_of_this_cluster_is_touched() {
        let [here, elsewhere] = [(); 2].map(|()| ApiServer {
            endpoint: "https://api.test".into(),
            ca: rcgen::generate_simple_self_signed(Vec::new()).unwrap().cert.pem(),
        });
        let cidr = |text: &str| vec![text.parse().unwrap()];
        let settings = Settings {
            node_cidrs: cidr("10.1.0.0/20"),
            pod_cidrs: cidr("10.2.0.0/16"),
            ..Settings::default()
        };
        let ours = files::config("", &settings, "a:443").unwrap();
        let passes = |config: &str, server: Option<&ApiServer>| {
            let kubeconfig = server.map(|server| files::kubeconfig(server, &Secret::new("")));
            let kubeconfig_without_token = kubeconfig.as_ref().map_or("", Secret::expose).into();
            let survey =
                Survey { config: config.into(), kubeconfig_without_token, ..Survey::default() };
            check_is_ours(&survey, &here).is_ok()
        };
        assert!(passes("", None) && passes(&ours, None) && passes(&ours, Some(&here)));
        assert!(!passes(&ours, Some(&elsewhere)));
        assert!(!passes("kind: HubConfig", None) && !passes("", Some(&here)));
    }
}
