//! A configuration that a workstation completes with the cluster and a credential.
#![allow(clippy::unwrap_used)]

use nodegraft_model::config::{
    self, Config, Credential, JoinCredential, JoinTarget, Overrides, Provider, TargetCluster,
};
use nodegraft_model::{Minor, Secret, VersionRequest};

const CA: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
const SETTINGS: &str = "# ours\nspec:\n  kubelet:\n    config: {maxPods: 42}\n";

fn eks() -> JoinTarget {
    let cluster = TargetCluster::Eks { name: "null".into(), region: "us-west-2".into() };
    let hubs = vec!["192.0.2.1:443".into(), "[2001:db8::1]:443".into()];
    JoinTarget { cluster, ca: CA.into(), hubs }
}

fn other() -> JoinTarget {
    JoinTarget {
        cluster: TargetCluster::Other { endpoint: "https://api.test:6443".into() },
        ..eks()
    }
}

fn read(text: &Secret) -> Config {
    config::read(text.expose().as_bytes(), &Overrides::default()).config.unwrap()
}

/// As the machine then reads it.
fn completed(target: &JoinTarget, settings: impl AsRef<[u8]>) -> Config {
    read(&target.complete(settings.as_ref()).config.unwrap().text)
}

fn errors(target: &JoinTarget, settings: &str) -> Vec<(usize, String)> {
    let errors = target.complete(settings.as_bytes()).errors;
    errors.into_iter().map(|error| (error.line, error.field)).collect()
}

#[test]
fn settings_need_no_cluster_and_no_identity_however_they_were_saved() {
    let config = completed(&eks(), SETTINGS);
    assert_eq!((&*config.cluster.name, &*config.cluster.region), ("null", "us-west-2"));
    assert_eq!((&config.hubs, &config.kubelet.config["maxPods"]), (&eks().hubs, &42.into()));
    let windows = format!("\u{feff}{}", SETTINGS.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!([completed(&eks(), windows), completed(&eks(), wide)], [config.clone(), config]);

    let cluster = completed(&other(), SETTINGS).cluster;
    assert_eq!(cluster.endpoint.as_deref(), Some("https://api.test:6443"));
    assert_eq!(cluster.ca.as_deref(), Some(CA));
}

#[test]
fn a_site_may_name_its_own_addresses() {
    let settings = "spec: {cluster: {apiServerEndpoint: 10.0.0.1:6443}, overlay: {hub: 10.0.0.2}}";
    let config = completed(&other(), settings);
    assert_eq!(config.cluster.endpoint.as_deref(), Some("https://10.0.0.1:6443"));
    assert_eq!(config.hubs, ["10.0.0.2:443"]);
}

#[test]
fn a_clash_or_a_mistake_is_reported_once_with_the_users_own_line() {
    let whole = "spec:\n  cluster:\n    name: test\n    region: us-west-2\n  hybrid:\n    \
                 ssm: {activationId: a}\n  node:\n    zone: rack a\n";
    let expected = [(3, "spec.cluster.name"), (6, "spec.hybrid.ssm"), (8, "spec.node.zone")];
    assert_eq!(errors(&eks(), whole), expected.map(|(line, field)| (line, field.to_owned())));
    let token = "spec:\n  hybrid:\n    bootstrapToken: {nodeName: a, tokenFile: /t}\n";
    assert_eq!(errors(&other(), token), [(3, "spec.hybrid.bootstrapToken.tokenFile".into())]);
    assert_eq!(errors(&eks(), token), [(3, "spec.hybrid.bootstrapToken".into())]);
}

#[test]
fn a_credential_replaces_the_stand_in_and_nothing_else() {
    let before = completed(&other(), "spec: {hybrid: {bootstrapToken: {nodeName: a}}}");
    assert!(before.provider.bootstrap().unwrap().is_stand_in());
    let token = Secret::new("123456.0123456789012345");
    let sent = config::with_credential(&before.text, &JoinCredential::Token(token.clone()));
    let Provider::Token(bootstrap) = read(&sent).provider else { panic!() };
    assert_eq!(
        (bootstrap.token, bootstrap.node_name),
        (Credential::Given(token), Some("a".into()))
    );
    assert_eq!(config::with_identity_of(&before.text, &sent), sent, "a repeat changes nothing");
}

#[test]
fn a_version_is_kept_as_it_was_written() {
    let wanted = VersionRequest::Latest(Minor(1, 30));
    let flagged = completed(&eks(), SETTINGS).with_kubernetes_version(wanted);
    assert_eq!(read(&flagged.text).kubernetes_version, Some(wanted));
    let stated = completed(&eks(), "spec: {artifacts: {kubernetesVersion: 1.30}}");
    assert_eq!(stated.kubernetes_version, Some(wanted));
    assert_eq!(errors(&eks(), "spec: {artifacts: {kubernetesVersion: new}}").len(), 1);
}
