//! `spec.containerd.registries`, from its text to containerd's files.
#![allow(clippy::unwrap_used)]

mod support;

use base64::prelude::{BASE64_STANDARD, Engine};
use nodegraft_model::components::{self, Inputs, desire};
use nodegraft_model::config::{self, GroupSettings, Overrides};
use nodegraft_model::ledger::{Entry, Prior};
use nodegraft_model::plan::plan;
use nodegraft_model::resource::{Id, Kind, Spec};
use nodegraft_model::runtime::registries::{ca_files_in, hosts_directory};
use nodegraft_model::{Version, paths};
use serde_json::json;
use support::{SSM, World, debian, inputs, text_of};

const CA: &str = "-----BEGIN CERTIFICATE-----
MIIBfzCCASWgAwIBAgIUI6MD/qxnJYBDqN+8KAosDjNXgo4wCgYIKoZIzj0EAwIw
FTETMBEGA1UEAwwKRXhhbXBsZSBDQTAeFw0yNzAxMDEwODQyNDZaFw0zNjEyMjkw
ODQyNDZaMBUxEzARBgNVBAMMCkV4YW1wbGUgQ0EwWTATBgcqhkjOPQIBBggqhkjO
PQMBBwNCAARMxDFOus8AU5SAwpsCpGWuLg5De0QbRqqSSgqxVE9GdbNPNzI3SCNd
XuEjoYmldnZ8vzhP7l9KCoP/eNVV1YyRo1MwUTAdBgNVHQ4EFgQUS2oeY2rNj0p1
RxaSUCK3SPm5KQ0wHwYDVR0jBBgwFoAUS2oeY2rNj0p1RxaSUCK3SPm5KQ0wDwYD
VR0TAQH/BAUwAwEB/zAKBggqhkjOPQQDAgNIADBFAiEAqfZWDpRpdnfwVAUxfxzZ
zxeI0HB/0KvsaIh7TOfV7p8CIBhB32KqYUtHU4WXNL7PvSWeSCc9HBjVfg9Ww1qu
MQay
-----END CERTIFICATE-----
";
const ROOT: &str = "/etc/containerd/certs.d";
const REGISTRY: &str = "[plugins.'io.containerd.grpc.v1.cri'.registry";
const MIRRORED: &str = "docker.io: {mirrors: m.test}";

fn block(entries: &str) -> String {
    format!("  containerd: {{registries: {{{entries}}}}}\n")
}

fn node(entries: &str) -> Inputs {
    inputs(debian(), &block(entries))
}

fn with_settings(toml: &str) -> Inputs {
    inputs(debian(), &format!("  containerd: {{config: {toml:?}, registries: {{{MIRRORED}}}}}\n"))
}

/// Without the comment at its top.
fn hosts(inputs: &Inputs, directory: &str) -> String {
    let desired = desire(inputs).unwrap();
    let text = text_of(&desired, &format!("{ROOT}/{directory}/hosts.toml"));
    text.parse::<toml::Table>().unwrap();
    text.split_once('\n').unwrap().1.replace("\n\n", "\n").trim().to_owned()
}

#[test]
fn mirrors_keep_their_order_and_come_before_the_registry() {
    let mirrors =
        "[z.test/, 'https://h.test/v2/hub', 'https://n.test/hub/v2/', 'http://[::1]:5000']";
    let inputs = node(&format!("docker.io: {{mirrors: {mirrors}, caFile: '/a \"b\".pem'}}"));
    let expected = r#"ca = ['/a "b".pem']
[host]
[host."https://z.test"]
capabilities = ["pull", "resolve"]
ca = ['/a "b".pem']
[host."https://h.test/v2/hub"]
capabilities = ["pull", "resolve"]
override_path = true
ca = ['/a "b".pem']
[host."https://n.test/hub/v2"]
capabilities = ["pull", "resolve"]
ca = ['/a "b".pem']
[host."http://[::1]:5000"]
capabilities = ["pull", "resolve"]"#;
    assert_eq!(hosts(&inputs, "docker.io"), expected);
    assert_eq!(ca_files_in(expected), ["/a \"b\".pem"]);
}

#[test]
fn without_fallback_the_last_mirror_stands_in_for_the_registry() {
    let inputs =
        node(&format!("_default: {{mirrors: m.test/v2/all, fallback: false, ca: {CA:?}}}"));
    let expected = r#"server = "https://m.test/v2/all"
capabilities = ["pull", "resolve"]
override_path = true
ca = ["nodegraft-ca.pem"]
[host]"#;
    assert_eq!(hosts(&inputs, "_default"), expected);
    assert!(ca_files_in(expected).is_empty());
}

#[test]
fn a_ca_is_the_same_however_it_was_pasted() {
    let with_notes = format!("subject=CN = Example CA\n{CA}\n");
    let forms = [CA.replace('\n', " "), CA.replace('\n', "\r\n  "), BASE64_STANDARD.encode(CA)];
    for form in forms.into_iter().chain([with_notes]) {
        let inputs = node(&format!("'r.test:5000': {{ca: {form:?}}}"));
        assert_eq!(hosts(&inputs, "r.test_5000_"), "ca = [\"nodegraft-ca.pem\"]\n[host]");
        let path = format!("{ROOT}/r.test_5000_/nodegraft-ca.pem");
        assert_eq!(text_of(&desire(&inputs).unwrap(), &path), CA);
    }
}

#[test]
fn an_entry_that_would_not_work_is_an_error_that_shows_no_secret() {
    let short = CA.replacen(&format!("{}\n", CA.lines().nth(2).unwrap()), "", 1);
    let key = format!("{CA}-----BEGIN PRIVATE KEY-----\nhunter2");
    for (entries, cause) in [
        ("'https://docker.io': {mirrors: m.test}", "no scheme"),
        ("'../a.b': {mirrors: m.test}", "no path"),
        ("'r.test:0443': {mirrors: m.test}", "not a registry's name"),
        ("dockerhub: {mirrors: m.test}", "not a registry's name"),
        ("'*': {mirrors: m.test}", "write _default"),
        ("index.docker.io: {mirrors: m.test}", "write docker.io"),
        ("'me:hunter2@r.test': {mirrors: m.test}", "has a login"),
        ("docker.io: {mirrors: 'https://me:hunter2@m.test'}", "has a login"),
        ("docker.io: {mirrors: 'https://m.test?key=hunter2'}", "not one plain"),
        ("docker.io: {mirrors: 'a.test,b.test'}", "not one plain"),
        ("docker.io: {mirrors: 'oci://m.test'}", "not one plain"),
        ("docker.io: {mirrors: [m.test, 'https://m.test/']}", "twice"),
        ("docker.io: {mirror: m.test}", "Did you mean mirrors"),
        ("docker.io: {fallback: false}", "there is no mirror"),
        ("docker.io: {}", "is empty"),
        ("docker.io: {ca: /ca.pem}", "caFile"),
        ("docker.io: {caFile: ca.pem}", "absolute"),
        (&format!("docker.io: {{ca: {short:?}}}"), "not whole"),
        (&format!("docker.io: {{ca: {key:?}}}"), "private key"),
    ] {
        let text = format!("{SSM}{}", block(entries));
        let errors = config::read(text.as_bytes(), &Overrides::default()).errors;
        let [only] = &errors[..] else { panic!("{entries}: {errors:?}") };
        let shown = only.to_string();
        assert!(shown.contains(cause) && !shown.contains("hunter2"), "{entries}: {shown}");
    }
}

#[test]
fn a_nodes_entries_merge_with_its_groups() {
    let entry = json!({"mirrors": ["https://group.test"], "ca": CA});
    let entries = json!({"docker.io": entry, "quay.io": entry, "ghcr.io": entry});
    let group = GroupSettings::read("a", &json!({"containerd": {"registries": entries}})).unwrap();
    let own = support::config(&block("docker.io: {mirrors: own.test}, ghcr.io: {mirrors: []}"));
    let merged = own.with_group(group.as_ref()).config.unwrap().containerd.registries;
    let mirrors = |name: &str| Vec::from_iter(merged[name].mirrors.iter().map(|url| url.as_str()));
    assert_eq!(mirrors("docker.io"), ["https://own.test/"]);
    assert_eq!(mirrors("quay.io"), ["https://group.test/"]);
    assert!(mirrors("ghcr.io").is_empty());
    assert_eq!(merged["docker.io"].ca.as_deref(), Some(CA));

    let login = json!({"containerd": {"registries": {"a.io": {"mirrors": "https://t@m.test"}}}});
    assert!(GroupSettings::read("a", &login).unwrap_err().one_line().contains("login"));
}

#[test]
fn an_entry_comes_and_goes_with_its_directory_and_no_restart() {
    let mut world = World::default();
    let without = inputs(debian(), "");
    world.converge(&without);
    let with = node(&format!("docker.io: {{mirrors: m.test, ca: {CA:?}}}"));
    let directory = format!("{ROOT}/docker.io");
    let [ca, hosts] = ["nodegraft-ca.pem", "hosts.toml"].map(|name| format!("{directory}/{name}"));
    let saved = format!("update file {}", paths::CONFIG);
    let expected = [saved, format!("create file {ca}"), format!("create file {hosts}")];
    assert_eq!(world.converge(&with), expected);

    for path in ["/etc/containerd", &directory] {
        let entry = Entry::new("registry-hosts", Prior::Absent);
        world.ledger.claim(Id::new(Kind::Directory, path), entry);
    }
    let changes = |inputs| {
        let mut desired = desire(inputs).unwrap();
        desired.keep_directories(&world.ledger, components::prunes_directories);
        plan(&desired, &world.observed, &world.ledger)
    };
    assert_eq!(changes(&with), []);
    let mut removals = changes(&without);
    removals.retain(|change| change.id.name != paths::CONFIG);
    let names = Vec::from_iter(removals.iter().map(|change| change.id.name.as_str()));
    assert_eq!(names, [hosts.as_str(), &ca, &directory]);
    assert_eq!(removals[2].after.iter().filter(|id| id.is_below(&removals[2].id)).count(), 2);
}

#[test]
fn the_files_follow_config_path_and_inline_mirrors_are_refused() {
    let moved = with_settings(&format!("{REGISTRY}]\nconfig_path = '/srv/hosts/:/etc/other'"));
    assert!(
        text_of(&desire(&moved).unwrap(), "/srv/hosts/docker.io/hosts.toml").contains("m.test")
    );

    let inline = with_settings(&format!("{REGISTRY}.mirrors.'quay.io']\nendpoint = ['https://q']"));
    let problem = desire(&Inputs { first_join: false, ..inline }).unwrap_err();
    assert!(problem.cause.contains("registry.mirrors"), "{problem:?}");

    let list = format!("version = 2\n{REGISTRY}]\nconfig_path = '/a:/b'");
    assert_eq!(hosts_directory(&list, Some(Version(1, 7, 28))).unwrap(), "/a");
    assert!(hosts_directory(&list, Some(Version(2, 1, 5))).unwrap_err().cause.contains("a list"));
}

#[test]
fn with_skip_config_the_owners_file_says_where_they_go() {
    let mut node = inputs(debian(), &format!("{}  skip: [config]\n", block(MIRRORED)));
    node.facts.containerd_config = Some(format!("version = 2\n{REGISTRY}]\nconfig_path = '/own'"));
    assert!(text_of(&desire(&node).unwrap(), "/own/docker.io/hosts.toml").contains("m.test"));

    node.facts.containerd_config = Some("version = 2".into());
    node.first_join = false;
    let desired = desire(&node).unwrap();
    assert!(desired.contested[0].cause.contains("config_path is empty"));
    assert!(!text_of(&desired, paths::CONTAINERD_CONFIG).is_empty());
}

#[test]
fn containerd_pulls_a_pause_image_whose_registry_has_an_entry() {
    let own = "602401143452.dkr.ecr.us-west-2.amazonaws.com";
    for (name, expected) in [("docker.io", false), ("_default", true), (own, true)] {
        let changes = World::default().plan(&node(&format!("{name}: {{mirrors: m.test}}")));
        let image = changes.iter().find(|change| change.id.kind == Kind::Image).unwrap();
        let spec = &image.resource.as_ref().unwrap().spec;
        let Spec::Image { has_registry_entry, .. } = spec else { panic!() };
        let waits = image.after.contains(&Id::file(format!("{ROOT}/{name}/hosts.toml")));
        assert_eq!((*has_registry_entry, waits), (expected, expected), "{name}");
    }
}
