//! A made-up machine and cluster for the tests of components and plans.
#![allow(dead_code, clippy::unwrap_used)]

use std::collections::BTreeMap;

use nodegraft_model::cluster::{Cluster, Connection};
use nodegraft_model::components::{Desired, Inputs, OverlayAssignment};
use nodegraft_model::config::{self, Config, Overrides};
use nodegraft_model::facts::{Cgroup, Facts, HostNetwork, Swap};
use nodegraft_model::ledger::{Applied, Entry, Goal, Ledger, Prior};
use nodegraft_model::manifest::Manifest;
use nodegraft_model::os::{Arch, Os};
use nodegraft_model::plan::Change;
use nodegraft_model::profile::{AuthMethod, MachineIdentity, Profile};
use nodegraft_model::resource::{Id, Observed, Spec, Tunnel};
use nodegraft_model::runtime::{self, Offers};
use nodegraft_model::{Digest, Minor, Secret, VersionRequest};

pub const SSM: &str = include_str!("../../../../examples/ssm.yaml");

/// The SSM example, with more lines under `spec`.
pub fn config(extra: &str) -> Config {
    let reading = config::read(format!("{SSM}{extra}").as_bytes(), &Overrides::default());
    reading.config.unwrap_or_else(|| panic!("{:?}", reading.errors))
}

pub fn facts(os: Os, arch: Arch) -> Facts {
    Facts {
        kernel: "6.1.0".into(),
        machine_id: "0123".into(),
        cpus: 4,
        memory_bytes: 16 << 30,
        disk_bytes: None,
        space: Vec::new(),
        cgroup: Cgroup::V2,
        systemd_running: true,
        swap: Swap::default(),
        firewall: None,
        network: HostNetwork { firewalld_has_policies: true, ..HostNetwork::default() },
        fips: false,
        apparmor: false,
        resolver_stub: false,
        missing_modules: Vec::new(),
        addresses: vec!["10.80.0.5".parse().unwrap()],
        default_address: Some("10.80.0.5".parse().unwrap()),
        containerd: None,
        containerd_config: None,
        containerd_config_is_owners: false,
        containerd_imports: Vec::new(),
        containerd_fragments: Vec::new(),
        docker_repository: false,
        cni_files: Vec::new(),
        decoded_proxy_ca: None,
        pods_lack_firewall: false,
        has_nft: false,
        packaged: false,
        agent_is_unconfirmed: false,
        has_pods: false,
        host_services: Default::default(),
        nvidia: Default::default(),
        selinux: false,
        provider_id: None,
        agent: Digest::of("nodegraft"),
        os,
        arch,
    }
}

pub fn debian() -> Facts {
    facts(Os::identify("debian", "12", "Debian 12").unwrap(), Arch::Amd64)
}

/// Each line has patches 2 and 3, and patch 3 has two builds.
pub fn manifest() -> Manifest {
    let patch = |minor: u32, patch: u32, date: &str| {
        let artifacts = ["amd64", "arm64"].map(|arch| {
            ["kubelet", "kubectl", "cni-plugins"].map(|name| {
                let uri = format!("https://assets.test/1.{minor}.{patch}/{date}/{arch}/{name}");
                format!("{{name: {name}, arch: {arch}, os: linux, uri: '{uri}', checksum_uri: '{uri}.sha256'}}")
            })
        });
        format!(
            "{{patch_version: {patch}, release_date: {date}, artifacts: [{}]}}",
            artifacts.concat().join(",")
        )
    };
    let lines = [28, 30, 34, 35].map(|minor| {
        let patches = [
            patch(minor, 3, "2026-02-01"),
            patch(minor, 3, "2026-03-01"),
            patch(minor, 2, "2026-04-01"),
        ];
        format!(
            "- {{major_minor_version: 1.{minor}, latest_patch_version: 3, patch_releases: [{}]}}\n",
            patches.join(",")
        )
    });
    let text = format!(
        "supported_eks_releases:\n{}ssm_releases: null\nregion_config: {{us-west-2: {{ecr_account_id: 602401143452}}}}",
        lines.concat()
    );
    Manifest::parse(text.as_bytes(), "manifest").unwrap()
}

pub fn inputs_at(version: Minor, facts: Facts, config: Config, offers: &Offers) -> Inputs {
    let connection = Connection {
        endpoint: "https://api.test".into(),
        ca: "CA\n".into(),
        service_cidr: "172.20.0.0/16".parse().unwrap(),
        node_networks: vec!["10.80.0.0/16".parse().unwrap()],
        pod_networks: vec!["10.85.0.0/16".parse().unwrap()],
        tunnelled: Vec::new(),
        redirected: Vec::new(),
    };
    Inputs {
        goal: Goal::Joined,
        profile: Some(Profile {
            format: Profile::FORMAT,
            node_name: "mi-1".into(),
            cluster: "prod".into(),
            region: "us-west-2".into(),
            owner: MachineIdentity {
                machine_id: "0123".into(),
                hardware_id: None,
                copy_mark: None,
            },
            credentials_file: false,
            auth_method: AuthMethod::Ssm,
        }),
        cluster: Some(Cluster {
            name: "prod".into(),
            region: "us-west-2".into(),
            version,
            connection,
            kubeadm: None,
        }),
        release: Some(manifest().release(VersionRequest::Latest(version), facts.arch).unwrap()),
        runtime: Some(runtime::choose(config.containerd.source, &facts, version, offers)),
        config: Some(config),
        overlay: None,
        first_join: false,
        reads_drop_ins: false,
        last_node_ip: None,
        inherited: Default::default(),
        facts,
    }
}

pub fn inputs(facts: Facts, extra: &str) -> Inputs {
    inputs_at(Minor(1, 34), facts, config(extra), &Offers::default())
}

pub const OVERLAY: &str = "  overlay: {hub: hub.test}\n";

pub fn enrolled(address: &str, pod_cidr: Option<&str>) -> Inputs {
    let tunnel = Tunnel {
        address: address.parse().unwrap(),
        pod_cidr: pod_cidr.map(|range| range.parse().unwrap()),
        cidrs: vec!["10.80.0.0/12".parse().unwrap()],
        gateway_networks: vec!["10.0.0.0/16".parse().unwrap()],
        mtu: 1420,
        services: None,
        api_servers: Vec::new(),
        redirects: Vec::new(),
        snat: Default::default(),
    };
    let overlay = OverlayAssignment { tunnel, enrolment: Secret::new("{}") };
    Inputs { overlay: Some(overlay), ..inputs(debian(), OVERLAY) }
}

pub fn text_of<'a>(desired: &'a Desired, wanted: &str) -> &'a str {
    let text = desired.resources.iter().find_map(|resource| match &resource.spec {
        Spec::File { path, text, .. } if path == wanted => Some(text.expose()),
        _ => None,
    });
    text.unwrap_or_else(|| panic!("no file {wanted}"))
}

/// Stands in for the machine and the engine: a change that is applied is then observed.
#[derive(Default)]
pub struct World {
    pub observed: BTreeMap<Id, Observed>,
    pub ledger: Ledger,
}

impl World {
    pub fn plan(&self, inputs: &Inputs) -> Vec<Change> {
        nodegraft_model::plan::plan(
            &nodegraft_model::components::desire(inputs).unwrap(),
            &self.observed,
            &self.ledger,
        )
    }

    /// Applies the plan, and gives it as lines without the reasons.
    pub fn converge(&mut self, inputs: &Inputs) -> Vec<String> {
        let changes = self.plan(inputs);
        changes.iter().for_each(|change| self.apply(change));
        changes.iter().map(|change| format!("{} {}", change.action, change.id)).collect()
    }

    pub fn apply(&mut self, change: &Change) {
        let id = change.id.clone();
        let Some(resource) = &change.resource else {
            match self.ledger.entries.remove(&id).map(|entry| entry.prior) {
                Some(Prior::File { digest, mode, uid: owner, .. }) => {
                    self.observed.insert(id, Observed::File { digest, mode, owner })
                }
                _ => self.observed.remove(&id),
            };
            return;
        };
        let prior = match self.observed.get(&id).cloned() {
            Some(Observed::File { digest, mode, owner: uid }) => {
                Prior::File { digest, mode, uid, gid: 0 }
            }
            _ => Prior::Absent,
        };
        let mut entry = Entry::for_resource(resource, prior);
        if let Some(download) = resource.spec.download() {
            entry.applied = Some(Applied::Download { url: download.url.clone() });
            entry.digest = Some(Digest::of(&download.url));
        }
        let seen = match &resource.spec {
            Spec::File { text, mode, .. } => {
                Observed::File { digest: Digest::of(text.expose()), mode: *mode, owner: 0 }
            }
            Spec::Agent { digest, .. } => {
                Observed::File { digest: digest.clone(), mode: 0o755, owner: 0 }
            }
            Spec::Binary { download, .. } => {
                Observed::File { digest: Digest::of(&download.url), mode: 0o755, owner: 0 }
            }
            Spec::Archive { .. } => Observed::Members(BTreeMap::new()),
            Spec::Link { target, .. } => Observed::Link(target.clone()),
            Spec::Packages(_) | Spec::SwapOff | Spec::Chains(_) | Spec::Tunnel(_) => {
                Observed::Outstanding(Vec::new())
            }
            Spec::Sysctl { value, .. } | Spec::Label { value, .. } => {
                Observed::Value(value.clone())
            }
            _ => Observed::Present,
        };
        self.observed.insert(id.clone(), seen);
        self.ledger.restarts_owed.remove(&id.name);
        self.ledger.claim(id, entry);
    }
}
