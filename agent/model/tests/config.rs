//! Reading a `NodeConfig`.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::config::{self, Overrides, ParsedConfig, Provider};
use nodegraft_model::skips::Skip;
use support::SSM;

const CODE: &str = "Zk3Qx9Lw2Vb7Rt5Ym8Pc";

fn read(text: &str) -> ParsedConfig {
    config::read(text.as_bytes(), &Overrides::default())
}

fn report(text: &str) -> String {
    let parsed = read(text);
    assert!(parsed.config.is_none(), "accepted: {text}");
    parsed.errors.iter().map(|error| format!("{error}\n")).collect()
}

#[test]
fn every_error_is_reported_with_line_and_field() {
    let errors = report(
        r#"apiVersion: node.eks.aws/v1
kind: NodeConfig
spec:
  cluster:
    nmae: prod
    region: Oregon
    apiServerEndpoint: http://api.test
    certificateAuthority: bm90IGEgY2VydA==
    cidr: 10.0.0.0
  hybrid:
    enableCredentialsFile: "true"
    iamRolesAnywhere:
      nodeName: Db_1
      trustAnchorArn: arn:aws:rolesanywhere:us-west-2:1:trust-anchor/a
      profileArn: arn:aws:rolesanywhere:us-east-1:1:profile/p
      certificatePath: server.pem
  node:
    zone: rack a
    labels:
      node-role.kubernetes.io/worker: ""
      foo/bar: baz/qux
      twice: a
      twice: b
    taints:
      - dedicated=db
      - {key: a, effect: Never}
  kubelet:
    config: [1]
    flags:
      - --hostname-override other
      - --node-labels=node-restriction.kubernetes.io/x=y
      - stray
  containerd:
    source: apt
    config: |
      [debug]
      level = info
  overlays: {}
"#,
    );
    insta::assert_snapshot!(errors);
}

#[test]
fn the_examples_are_valid() {
    assert!(matches!(support::config("").provider, Provider::Ssm(_)));
    let config = read(include_str!("../../../examples/roles-anywhere.yaml")).config.unwrap();
    let Provider::RolesAnywhere { settings, aws_config_path } = config.provider else { panic!() };
    assert_eq!(settings.certificate_path, "/etc/iam/pki/server.pem");
    assert_eq!(settings.private_key_path, "/etc/iam/pki/server.key");
    assert_eq!(aws_config_path, "/etc/aws/hybrid/config");
}

#[test]
fn what_nodeadm_accepts_is_accepted() {
    let json = format!(
        r#"{{"metadata": {{"name": "x"}}, "Spec": {{"CLUSTER": {{"name": "prod", "region": "cn-north-1", "id": "",
        "enableOutpost": false, "cidr": ""}}, "instance": {{"localStorage": {{"strategy": "RAID0"}}}}, "kubelet": null,
        "hybrid": {{"ssm": {{"activationID": "00000000-0000-4000-8000-000000000000", "activationCode": "{CODE}"}}}}}}}}"#
    );
    assert_eq!(read(&json).errors, []);
    assert_eq!(read(&format!("\u{feff}{}", SSM.replace('\n', "\r\n"))).errors, []);
}

#[test]
fn the_node_config_is_found_among_other_documents() {
    let parsed =
        read(&format!("kind: Other\n---\n{SSM}---\n{}---\n", SSM.replace("prod", "second")));
    assert_eq!(parsed.config.unwrap().cluster.name, "prod");
    assert_eq!(parsed.warnings.len(), 1);
}

#[test]
fn scalars_keep_their_own_text() {
    let config = support::config(
        "  node: {region: 010, labels: {version: 1.30, spot: no, none: null, empty: }}\n",
    );
    let values: Vec<_> = config.labels.values().map(String::as_str).collect();
    assert_eq!(values, ["", "null", "no", "010", "1.30"]);
}

#[test]
fn kubelet_settings_keep_their_types() {
    let config = support::config(
        "  kubelet: {config: {a: 1, b: '1', c: no, d: 'no', e: 10%, f: [0.5], g: ''}}\n",
    );
    let expected = serde_json::json!({"a": 1, "b": "1", "c": false, "d": "no", "e": "10%", "f": [0.5], "g": ""});
    assert_eq!(serde_json::Value::from(config.kubelet.config), expected);
}

#[test]
fn flags_mean_what_they_mean_to_nodeadm() {
    let config = support::config(
        r#"  kubelet:
    flags: ["--a=1 --b=2", "--c 3", --d, "4", "--e='x y'", "--f=$HOME %h \\ \"", -v=5, --g]
"#,
    );
    let flags: Vec<_> = config.kubelet.flags.iter().map(ToString::to_string).collect();
    assert_eq!(
        flags,
        ["--a=1", "--b=2", "--c=3", "--d=4", "--e=x y", "--f=$HOME %h \\ \"", "--v=5", "--g"]
    );
}

#[test]
fn a_label_overrides_the_region_and_the_command_line_overrides_the_file() {
    let text = format!(
        "{SSM}  node:\n    zone: file\n    labels: {{topology.kubernetes.io/region: label, a: file}}\n    taints: ['t=file:NoExecute']\n"
    );
    let overrides = Overrides {
        region: Some("flag".into()),
        zone: Some("flag".into()),
        labels: vec!["a=flag".into()],
        taints: vec!["t=flag:NoExecute".into(), "t:NoSchedule".into()],
        ..Overrides::default()
    };
    let config = config::read(text.as_bytes(), &overrides).config.unwrap();
    assert_eq!(config.labels.values().collect::<Vec<_>>(), ["flag", "label", "flag"]);
    assert_eq!(
        config.taints.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["t=flag:NoExecute", "t:NoSchedule"]
    );
}

#[test]
fn the_saved_text_means_the_same_without_the_flags() {
    let text = format!(
        "{SSM}  kubelet:\n    config: {{a: 'no', b: no, \"c: d\": [\"x\\ny\", {{}}, [], {{e: &e ' # '}}, *e], f: }}\n  \
         containerd:\n    config: |\n      [debug]\n\n        level = \"info\"\n"
    );
    let overrides =
        Overrides { labels: vec!["v=1.30".into(), "empty=".into()], ..Overrides::default() };
    let first = config::read(text.as_bytes(), &overrides).config.unwrap();
    assert_eq!(first.labels.len(), 2);
    assert_eq!(read(first.text.expose()).config.unwrap(), first);
}

#[test]
fn a_bad_flag_is_blamed_on_the_command_line() {
    let overrides =
        Overrides { labels: vec!["bare".into(), "a=b c".into()], ..Overrides::default() };
    let errors = config::read(SSM.as_bytes(), &overrides).errors;
    assert_eq!(errors.len(), 2);
    assert!(errors.iter().all(|error| error.to_string().starts_with("command line: ")));
}

#[test]
fn parts_of_user_data_merge_in_order() {
    let part = |kind: &str, body: &str| format!("--B\nContent-Type: {kind}\n\n{body}\n");
    let text = [
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"B\"\n\n".to_owned(),
        part("text/x-shellscript", "#!/bin/sh\n: : :"),
        part(
            "application/node.eks.aws",
            &format!("{SSM}  kubelet: {{flags: [--a], config: {{x: {{y: 1}}}}}}"),
        ),
        part(
            "application/node.eks.aws",
            "spec: {cluster: {name: later}, kubelet: {flags: [--b], config: {x: {z: 2}}}}",
        ),
        "--B--\n".to_owned(),
    ]
    .concat();
    let config = read(&text).config.unwrap();
    assert_eq!((config.cluster.name.as_str(), config.kubelet.flags.len()), ("later", 2));
    assert_eq!(config.kubelet.config["x"], serde_json::json!({"y": 1, "z": 2}));
    let line = 1 + text.lines().position(|line| line.contains("later")).unwrap();
    assert_eq!(read(&text.replace("later", "not valid")).errors[0].line, line);
}

#[test]
fn a_misplaced_activation_code_is_never_quoted() {
    let start = SSM.split("    ssm:").next().unwrap();
    for ssm in [
        format!("{{activationId: {CODE}, activationCode: short}}"),
        format!("{{activationCode:{CODE}}}"),
        format!("{{activationCode {CODE}}}"),
        format!("{{{CODE}}}"),
        format!("{{activationCode: [{CODE}]}}"),
        format!("{{activationCodeFile: {CODE}}}"),
        format!("{{activationCode: \"{CODE}}}"),
        CODE.to_owned(),
    ] {
        let report = report(&format!("{start}    ssm: {ssm}\n"));
        assert!(!report.contains(&CODE[..8]), "{report}");
    }
    assert!(!format!("{:?}", read(&SSM.replace("replace-with-your-code", CODE))).contains(CODE));
}

#[test]
fn input_that_is_no_configuration_gets_one_clear_error() {
    let laughs: String =
        (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    for (text, expected) in [
        (String::new(), "empty"),
        ("# nothing\n".into(), "empty"),
        ("just words".into(), "expected a map"),
        ("a: b\n\tc: d".into(), "line 2"),
        ("a: b\n\0".into(), "not UTF-8"),
        ("[".repeat(100), "nested"),
        (format!("a0: &a0 x\n{laughs}"), "aliases"),
        (" ".repeat(config::MAX_BYTES + 1), "1 MiB"),
    ] {
        let report = report(&text);
        assert!(report.contains(expected) && report.lines().count() == 1, "{expected}: {report}");
    }
}

#[test]
fn nvidia_is_off_unless_the_flag_or_a_key_asks_for_it() {
    let read = |block: &str, install_nvidia| {
        let overrides = Overrides { install_nvidia, ..Overrides::default() };
        let text = format!("{SSM}  nvidia: {block}\n");
        let config = config::read(text.as_bytes(), &overrides).config.unwrap();
        let saved = config::read(config.text.expose().as_bytes(), &Overrides::default());
        assert_eq!(saved.config.unwrap().nvidia, config.nvidia);
        config.nvidia.map(|nvidia| (nvidia.install, nvidia.device_plugin))
    };
    assert_eq!(read("", false), None);
    assert_eq!(read("{install: false}", false), None);
    assert_eq!(read("{install: false}", true), Some((true, true)));
    assert_eq!(read("{devicePlugin: false}", true), Some((true, false)));
    assert_eq!(read("{devicePlugin: true}", false), Some((false, true)));
}

#[test]
fn nodeadms_flags_are_saved_once() {
    let overrides = Overrides {
        skips: [Skip::NodeIp, Skip::ClusterAccess].into(),
        manifest: Some("/srv/manifest.yaml".into()),
        image_provider: Some("/opt/login".into()),
        ..Overrides::default()
    };
    let read = |text: &str, overrides: &Overrides| {
        config::read(text.as_bytes(), overrides).config.unwrap()
    };
    let first = read(&format!("{SSM}  skip: [config]\n"), &overrides);
    assert_eq!(first.skips, [Skip::NodeIp, Skip::ClusterAccess, Skip::Config].into());
    assert_eq!(first.artifacts, config::Artifacts::Manifest("/srv/manifest.yaml".into()));
    assert_eq!(read(first.text.expose(), &Overrides::default()), first);
    assert_eq!(read(first.text.expose(), &overrides), first);
    assert!(report(&format!("{SSM}  skip: [run]\n")).contains("spec.skip"));
}
