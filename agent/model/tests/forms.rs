//! Configurations as people save them.
#![allow(clippy::unwrap_used)]

use base64::Engine;
use nodegraft_model::Secret;
use nodegraft_model::config::{self, Config, Overrides};
use nodegraft_model::manifest::Manifest;

const ID: &str = "abcdef00-0000-4000-8000-000000000000";
const CA: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";

fn packed(text: &str) -> String {
    base64::engine::general_purpose::STANDARD.encode(text)
}

fn clean() -> String {
    format!(
        r#"spec:
  cluster:
    name: prod
    region: us-west-2
    certificateAuthority: {}
  hybrid:
    ssm:
      activationId: {ID}
      activationCode: Zk3Qx9Lw2Vb7Rt5Ym8Pc
  node:
    labels:
      a: "1.30"
      b: "01"
      c: "no"
      d: "true"
  containerd:
    config: |
      [debug]
      level = "info"
"#,
        packed(CA)
    )
}

fn meaning(bytes: impl AsRef<[u8]>) -> Config {
    let parsed = config::read(bytes.as_ref(), &Overrides::default());
    let config = parsed.config.unwrap_or_else(|| panic!("{:?}", parsed.errors));
    let saved = config::read(config.text.expose().as_bytes(), &Overrides::default()).config;
    assert_eq!(saved.as_ref(), Some(&config));
    Config { text: Secret::new(""), ..config }
}

#[test]
fn every_form_means_what_the_clean_file_means() {
    let text = clean();
    let ca = packed(CA);
    let json: serde_json::Value = serde_yaml::from_str(&text).unwrap();
    let json = serde_json::to_string_pretty(&json).unwrap();
    let unquoted = ["1.30", "01", "no", "true"]
        .iter()
        .fold(text.clone(), |text, value| text.replace(&format!("\"{value}\""), value));
    for form in [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("# a\n---\n---\n{}\n---\n# b\n...\n", text.replace("prod", "prod # c")),
        text.replace("spec:", "SPEC:").replace("activationId", "ActivationID"),
        text.replace(ID, &format!("' {} '", ID.to_uppercase())),
        text.replace(&ca, &format!("|\n      {}\n      {}", &ca[..9], &ca[9..])),
        text.replace(&ca, &format!("{}\n      {}", &ca[..9], &ca[9..])),
        text.replace(&ca, &packed(&CA.replace('\n', "\r\n"))),
        json.replace("  ", "\t"),
        json,
        unquoted,
    ] {
        assert_eq!(meaning(&form), meaning(&text), "{form}");
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(order).collect();
        assert_eq!(meaning(wide), meaning(&text));
    }
}

#[test]
fn each_typing_error_is_named_with_its_line() {
    for (old, new, named) in [
        ("region:", "regoin:", "Did you mean region?"),
        ("b: \"01\"", "a: x", "twice"),
        ("    region", "\tregion", "tab"),
        ("    name", "\tname", "tab"),
        ("name: ", "name:\u{a0}", "no-break space"),
        ("prod", "“prod”", "curly"),
        ("name:", "“name”:", "curly"),
        ("\"no\"", "‘no’", "curly"),
        ("Zk3Qx9Lw2Vb7Rt5Ym8Pc", "“Zk3Qx9Lw2Vb7Rt5Ym8Pc”", "curly"),
        ("Zk3Qx9Lw2Vb7Rt5Ym8Pc", "<your SSM activation code>", "not filled in"),
        ("Zk3Qx9Lw2Vb7Rt5Ym8Pc", "${THE_SSM_ACTIVATION_CODE}", "not filled in"),
        ("prod", "prod-${STAGE}", "not filled in"),
        ("\"01\"", "<rack>", "not filled in"),
        ("c: \"no\"", "node-role.kubernetes.io/worker: ''", "may not give itself"),
    ] {
        let line = 1 + clean().lines().position(|line| line.contains(old)).unwrap();
        let errors =
            config::read(clean().replace(old, new).as_bytes(), &Overrides::default()).errors;
        let [error] = &errors[..] else { panic!("{new}: {errors:?}") };
        assert!(error.line == line && error.to_string().contains(named), "{new}: {error}");
    }
}

#[test]
fn depth_and_aliases_are_refused_past_their_limits() {
    let with = |settings: String| {
        let text = format!("{}  kubelet:\n    config: {{{settings}}}\n", clean());
        config::read(text.as_bytes(), &Overrides::default()).errors.pop().map(|error| error.cause)
    };
    let nested = |depth| format!("a: {}x{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(with(nested(60)), None);
    assert!(with(nested(61)).unwrap().contains("64 deep"));
    let repeated = |times| format!("a: &a {}, b: [{}]", "x".repeat(1 << 16), "*a,".repeat(times));
    assert_eq!(with(repeated(14)), None);
    assert!(with(repeated(16)).unwrap().contains("aliases"));
}

fn with_a_flag(settings: &str) -> config::ParsedConfig {
    let text = format!("{}  kubelet:\n    config: {{{settings}}}\n", clean());
    config::read(text.as_bytes(), &Overrides { zone: Some("a".into()), ..Overrides::default() })
}

#[test]
fn a_file_that_a_flag_rewrites_keeps_its_values() {
    for value in ["|x", ">x", "[|]", "-1", "a:b", "yes", r#""\uFFFD \uFEFF \N \L \x7f é🦀""#] {
        let parsed = with_a_flag(&format!("podLogsDir: {value}"));
        let config = parsed.config.unwrap_or_else(|| panic!("{value}: {:?}", parsed.errors));
        assert_eq!(meaning(config.text.expose()).kubelet, config.kubelet, "{value}");
    }
}

#[test]
fn a_file_that_outgrows_a_limit_when_a_flag_rewrites_it_is_refused() {
    let long = format!("a: {}{}{}", "[".repeat(50), "x,".repeat(20_000), "]".repeat(50));
    for settings in [long, format!("? {} : a", "k".repeat(2000))] {
        let errors = with_a_flag(&settings).errors;
        assert!(matches!(&errors[..], [error] if error.cause.contains("flags")), "{errors:?}");
    }
}

#[test]
fn a_kubeadm_line_replaces_the_saved_token_and_hash() {
    let hash = |digit: &str| format!("sha256:{}", digit.repeat(64));
    let text = |token: &str, hash: String| {
        format!(
            "spec:\n  cluster: {{apiServerEndpoint: '192.0.2.1:6443'}}\n  \
             hybrid: {{bootstrapToken: {{{token}, caCertHashes: {hash}}}}}"
        )
    };
    let token = "abcdef.0123456789abcdef";
    let mut overrides = Overrides::default();
    overrides.join.token = Some(Secret::new(token));
    overrides.join.ca_hashes = vec![hash("2")];
    let merged = config::read(text("tokenFile: /token", hash("1")).as_bytes(), &overrides);
    let expected = meaning(text(&format!("token: {token}"), hash("2")));
    assert_eq!(meaning(merged.config.unwrap().text.expose()), expected);
}

#[test]
fn a_manifest_may_be_saved_on_windows() {
    let text = "supported_eks_releases:\n\
                - {major_minor_version: '1.34', latest_patch_version: '3', patch_releases: []}\n";
    let read = |bytes: &[u8]| format!("{:?}", Manifest::parse(bytes, "manifest.yaml").unwrap());
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(marked.as_bytes()), read(text.as_bytes()));
    assert_eq!(read(&wide), read(text.as_bytes()));
}
