//! Proxies, and the services of the host that a node has to live with.

mod support;

use nodegraft_model::components::{self, Inputs};
use nodegraft_model::config::{self, Overrides};
use nodegraft_model::facts::{Firewall, HostServices};
use nodegraft_model::os::{Arch, Os};
use nodegraft_model::proxy::Proxy;
use nodegraft_model::resource::Spec;
use support::{SSM, debian, facts, inputs};

fn variables(pairs: &[(&str, &str)]) -> Overrides {
    let value = |name: &str| {
        pairs.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
    };
    Overrides { proxy: Proxy::from_variables(value), ..Overrides::default() }
}

fn urls(extra: &str, overrides: &Overrides) -> [Option<String>; 2] {
    let first =
        config::read(format!("{SSM}{extra}").as_bytes(), overrides).config.expect("it is valid");
    let saved = config::read(first.text.expose().as_bytes(), &Overrides::default()).config;
    assert_eq!(saved.as_ref(), Some(&first));
    let proxy = first.proxy.unwrap_or_default();
    [proxy.https, proxy.http].map(|url| Some(url?.expose().to_owned()))
}

#[test]
fn the_setting_overrides_the_variables_and_either_is_saved() {
    let none = variables(&[]);
    let set = variables(&[("https_proxy", "env:8080"), ("HTTP_PROXY", "")]);
    let url = |text: &str| Some(text.to_owned());
    assert_eq!(urls("", &none), [None, None]);
    assert_eq!(urls("", &set), [url("http://env:8080"), None]);
    assert_eq!(urls("  proxy: {caFile: /ca}\n", &set), [url("http://env:8080"), None]);
    assert_eq!(urls("  proxy: {https: direct}\n", &set), [None, None]);
    let both = url("http://a:b%40c@own:80");
    assert_eq!(urls("  proxy: {https: 'http://a:b@c@own/'}\n", &set), [both.clone(), both]);
}

#[test]
fn a_bad_proxy_is_named_without_its_password() {
    for (block, field) in [
        ("proxy: {https: 'socks5://me:hunter2@p:1'}", "spec.proxy.https"),
        ("proxy: {http: 'http://me:hunter2/x@p:1'}", "spec.proxy.http"),
        ("proxy: {https: 'https://me:hunter2@p'}\n  overlay: {hub: 'h:443'}", "spec.proxy.https"),
        ("proxy: {noProxy: ['a b']}", "spec.proxy.noProxy[0]"),
        ("proxy: {caFile: ca.pem}", "spec.proxy.caFile"),
        ("artifacts: {manifest: 'http://mirror/m.yaml'}", "spec.artifacts.manifest"),
        ("artifacts: {manifest: 'https://mirror/m.yaml', bundle: /b}", "spec.artifacts"),
    ] {
        let reading = config::read(format!("{SSM}  {block}\n").as_bytes(), &Overrides::default());
        let fields: Vec<_> = reading.errors.iter().map(|error| error.field.as_str()).collect();
        assert_eq!(fields, [field], "{block}");
        assert!(!reading.errors[0].to_string().contains("hunter2"));
    }
}

fn made_by(inputs: &Inputs, names: &[&str]) -> String {
    let all = components::desire(inputs).expect("the inputs are sound").resources.into_iter();
    let shown =
        all.filter(|resource| names.contains(&resource.component)).map(|resource| match &resource
            .spec
        {
            Spec::File { path, text, mode } => format!("== {path} ({mode:o})\n{}", text.expose()),
            Spec::Packages(all) => {
                format!("== {:?}\n", all.iter().map(|package| &package.name).collect::<Vec<_>>())
            }
            _ => format!("== {}\n", resource.id()),
        });
    shown.collect()
}

#[test]
fn each_service_gets_the_proxy() {
    let block = "  proxy: {https: 'http://u:p$w@proxy:3128', noProxy: '*.corp, localhost', caFile: '/a b.pem'}\n";
    insta::assert_snapshot!(made_by(&inputs(debian(), block), &["proxy"]));
}

#[test]
fn a_hardened_el10_gets_what_it_needs() {
    let mut facts =
        facts(Os::identify("rhel", "10.0", "RHEL 10").expect("it is supported"), Arch::Amd64);
    facts.kernel = "6.12.0-55.el10_0.x86_64".into();
    facts.selinux = true;
    facts.firewall = Some(Firewall::Firewalld);
    facts.cni_files = vec!["10-calico.conflist".into()];
    facts.host_services = HostServices {
        networkd: true,
        network_manager: true,
        cloud_setup: true,
        fapolicyd: true,
        kubeadm: false,
    };
    let names = ["fapolicyd", "host-packages", "firewall", "pod-forwarding", "neighbours"];
    insta::assert_snapshot!(made_by(&inputs(facts, ""), &names));
}
