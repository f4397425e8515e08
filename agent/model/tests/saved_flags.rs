//! What a later command makes of the flags of an earlier one, and of a spent activation code.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::Secret;
use nodegraft_model::config::{
    self, Config, KubeadmJoin, Overrides, ParsedConfig, Provider, SavedConfig, ZONE,
};
use nodegraft_model::proxy::Proxy;
use nodegraft_model::skips::Skip;
use support::SSM;

const BARE: &str = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\n";
const CODE: &str = "replace-with-your-code";

fn every_flag() -> Overrides {
    let variable = |name: &str| match name {
        "HTTPS_PROXY" => Some("http://proxy.test:3128".to_owned()),
        "NO_PROXY" => Some(".corp.test".to_owned()),
        _ => None,
    };
    Overrides {
        region: Some("north".into()),
        zone: Some("rack-a".into()),
        labels: vec!["environment=production".into(), "tier=1".into()],
        taints: vec!["db=yes:NoSchedule".into()],
        install_nvidia: true,
        hubs: Vec::new(),
        proxy: Proxy::from_variables(variable),
        skips: [Skip::NodeIp].into(),
        manifest: Some("https://mirror.test/manifest.yaml".into()),
        image_provider: Some("/opt/provider".into()),
        join: KubeadmJoin::default(),
    }
}

fn labels(list: &[&str]) -> Overrides {
    Overrides { labels: list.iter().map(|&text| text.into()).collect(), ..Overrides::default() }
}

fn meaning(config: &Config) -> Config {
    Config { text: Secret::new(""), flags: None, ..config.clone() }
}

/// The saved state of one machine.
#[derive(Default)]
struct Machine(SavedConfig);

impl Machine {
    fn with_every_flag() -> (Self, Config) {
        let mut machine = Self::default();
        let config = machine.init(SSM, &every_flag());
        (machine, config)
    }

    fn read(&self, text: &str, flags: &Overrides, reset: bool) -> ParsedConfig {
        config::read_with_flags(text.as_bytes(), &self.0, flags, reset)
    }

    /// Also checks that the daemon reads the same from what is saved.
    fn save(&mut self, parsed: ParsedConfig) -> Config {
        let config = parsed.config.unwrap_or_else(|| panic!("{:?}", parsed.errors));
        let stored = config.flags.as_ref().map(Overrides::to_stored);
        let flags = stored.map(|text| serde_json::from_str(text.expose()).unwrap());
        let again = config::read_saved(config.text.expose().as_bytes(), flags.as_ref());
        assert_eq!(again.config.as_ref(), Some(&config));
        self.0 = SavedConfig { text: Some(config.text.clone()), flags };
        config
    }

    fn init(&mut self, text: &str, flags: &Overrides) -> Config {
        self.save(self.read(text, flags, false))
    }

    fn saved_text(&self) -> String {
        self.0.text.as_ref().unwrap().expose().to_owned()
    }
}

fn hubs(list: &[&str]) -> Overrides {
    Overrides { hubs: list.iter().map(|&text| text.into()).collect(), ..Overrides::default() }
}

#[test]
fn hubs_are_kept_until_a_later_flag_or_file_names_others() {
    let mut machine = Machine::default();
    let both = ["a.test:443", "[2001:db8::1]:8443"];
    assert_eq!(machine.init(SSM, &hubs(&both)).hubs, both);
    assert_eq!(machine.saved_text(), SSM);
    assert_eq!(machine.init(SSM, &Overrides::default()).hubs, both);
    assert_eq!(machine.init(SSM, &hubs(&["b.test:443"])).hubs, ["b.test:443"]);

    for stated in ["c.test", "[c.test]"] {
        let file = format!("{SSM}  overlay: {{hub: {stated}, port: 4000}}\n");
        assert_eq!(machine.init(&file, &Overrides::default()).hubs, ["c.test:443"]);
        assert_eq!(machine.init(&file, &hubs(&both)).hubs, both);
        assert_eq!(machine.init(&machine.saved_text(), &Overrides::default()).hubs, both);
    }
}

#[test]
fn hubs_that_user_data_has_folded_in_outlast_it() {
    let folded = config::read(SSM.as_bytes(), &hubs(&["a.test:443"])).config.unwrap();
    let mut machine = Machine(SavedConfig { text: Some(folded.text), flags: None });
    assert_eq!(machine.init(&machine.saved_text(), &labels(&["a=b"])).hubs, ["a.test:443"]);
    assert_eq!(machine.init(SSM, &Overrides::default()).hubs, ["a.test:443"]);
}

#[test]
fn flags_stay_apart_from_the_file_and_outlast_it() {
    let (mut machine, first) = Machine::with_every_flag();
    assert_eq!(first.text.expose(), SSM);
    let folded = config::read(SSM.as_bytes(), &every_flag()).config.unwrap();
    assert_eq!(meaning(&first), meaning(&folded));

    assert_eq!(machine.init(SSM, &Overrides::default()), first);
    assert_eq!(machine.init(SSM, &every_flag()), first);
    let edited = machine.init(&format!("{SSM}# edited\n"), &Overrides::default());
    assert_eq!(meaning(&edited), meaning(&first));
}

#[test]
fn what_a_new_file_states_wins_for_good() {
    let states_all = format!(
        "{SSM}  node: {{region: south, labels: {{{ZONE}: rack-b}}, taints: [db=no:NoSchedule]}}
  kubelet: {{flags: ['--node-labels=environment=test,tier=2'], imageCredentialProvider: /other}}
  nvidia: {{install: false}}
  proxy: {{https: direct}}
  artifacts: {{bundle: /bundle.tar.gz}}
  skip: [node-ip-validation]\n"
    );
    let (mut machine, _) = Machine::with_every_flag();
    let alone = Machine::default().init(&states_all, &Overrides::default());
    assert_eq!(meaning(&machine.init(&states_all, &Overrides::default())), meaning(&alone));
    let only_the_skip = Overrides { skips: [Skip::NodeIp].into(), ..Overrides::default() };
    assert_eq!(machine.init(SSM, &Overrides::default()).flags, Some(only_the_skip));
}

#[test]
fn an_edit_of_the_saved_file_overrides_the_saved_flags() {
    let edited = format!("{SSM}  node: {{zone: rack-b}}\n");
    let config = config::read_saved(edited.as_bytes(), Some(&every_flag())).config.unwrap();
    assert_eq!(config.labels[ZONE], "rack-b");
    assert_eq!(config.labels["environment"], "production");
}

#[test]
fn a_flag_overrides_the_file_that_it_comes_with() {
    let mut machine = Machine::default();
    let file = format!("{SSM}  node: {{labels: {{tier: file}}}}\n");
    assert_eq!(machine.init(&file, &labels(&["tier=flag", "more=1"])).labels["tier"], "flag");
    assert!(!machine.saved_text().contains("more"));
    assert_eq!(machine.init(&machine.saved_text(), &Overrides::default()).labels["tier"], "flag");
    assert_eq!(machine.init(SSM, &Overrides::default()).labels["tier"], "flag");
}

#[test]
fn a_later_flag_replaces_an_earlier_one_in_either_form() {
    let mut machine = Machine::default();
    machine.init(SSM, &labels(&[&format!("{ZONE}=a")]));
    let later = Overrides {
        zone: Some("b".into()),
        taints: vec!["db=1:NoSchedule".into(), "db=2:NoSchedule".into()],
        ..Overrides::default()
    };
    let config = machine.init(SSM, &later);
    assert_eq!(config.labels[ZONE], "b");
    assert_eq!(config.flags.unwrap().taints, ["db=2:NoSchedule"]);
}

#[test]
fn flags_can_be_taken_away() {
    let (mut machine, _) = Machine::with_every_flag();
    let mut removals = labels(&["tier-", &format!("{ZONE}-"), "never-set-"]);
    removals.taints.push("db-".into());
    let config = machine.init(SSM, &removals);
    assert_eq!(Vec::from_iter(config.labels.values()), ["production", "north"]);
    assert_eq!(config.taints, []);

    let reset = machine.save(machine.read(SSM, &labels(&["new=1"]), true));
    assert_eq!(reset.flags, Some(labels(&["new=1"])));
    assert_eq!(machine.save(machine.read(SSM, &Overrides::default(), true)), support::config(""));
}

#[test]
fn what_the_file_states_cannot_be_taken_away_by_a_flag() {
    let file = format!("{SSM}  node: {{labels: {{tier: a}}, taints: [db:NoSchedule]}}\n");
    let flags = Overrides { taints: vec!["db:NoSchedule-".into()], ..labels(&["tier-"]) };
    let parsed = Machine::default().read(&file, &flags, false);
    assert_eq!(parsed.config, None);
    let fields: Vec<_> = parsed.errors.iter().map(|error| &error.field).collect();
    assert_eq!(fields, ["--label", "--taint"]);
}

#[test]
fn a_bad_flag_is_never_saved() {
    for label in ["bare", "a=b c", "=x"] {
        assert_eq!(Machine::default().read(SSM, &labels(&[label]), false).config, None, "{label}");
    }
}

#[test]
fn a_kubeadm_line_serves_a_later_file_that_names_no_provider() {
    let join = KubeadmJoin {
        endpoint: Some("192.0.2.1:6443".into()),
        token: Some(Secret::new("abcdef.0123456789abcdef")),
        ca_hashes: vec![format!("sha256:{}", "0".repeat(64))],
        node_name: Some("shop-1".into()),
    };
    let mut machine = Machine::default();
    let first = machine.init(BARE, &Overrides { join, ..Overrides::default() });
    let later =
        machine.init(&format!("{BARE}spec: {{node: {{zone: a}}}}\n"), &Overrides::default());
    assert_eq!(later.provider, first.provider);
    assert_eq!(later.cluster, first.cluster);
    assert_eq!(machine.init(SSM, &Overrides::default()), support::config(""));
}

#[test]
fn flags_that_were_folded_into_the_saved_text_are_kept_too() {
    let file = format!("{SSM}  node:\n    labels:\n      own: plain\n");
    let folded = config::read(file.as_bytes(), &every_flag()).config.unwrap();
    let machine = || Machine(SavedConfig { text: Some(folded.text.clone()), flags: None });

    assert_eq!(machine().init(folded.text.expose(), &Overrides::default()), folded);
    assert_eq!(meaning(&machine().init(&file, &Overrides::default())), meaning(&folded));
    assert!(!machine().init(SSM, &Overrides::default()).labels.contains_key("own"));
    let commented =
        format!("# Rack 4.\n\n{}", folded.text.expose().replace("spec:", "spec:  # ours"));
    let mut edited = Machine(SavedConfig { text: Some(Secret::new(commented)), flags: None });
    assert_eq!(meaning(&edited.init(&file, &Overrides::default())), meaning(&folded));
    let mut expected = meaning(&folded);
    expected.labels.remove("tier");
    assert_eq!(meaning(&machine().init(folded.text.expose(), &labels(&["tier-"]))), expected);
}

#[test]
fn a_quoted_value_in_a_file_that_init_has_saved_is_no_flag() {
    let file = config::read(SSM.as_bytes(), &labels(&["quoted=1"])).config.unwrap().text;
    let mut machine = Machine::default();
    machine.init(file.expose(), &Overrides::default());
    assert!(machine.init(SSM, &Overrides::default()).labels.is_empty());
}

#[test]
fn a_spent_code_leaves_every_form_of_a_file() {
    let mime = format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=b\n\n--b\n\
         Content-Type: application/node.eks.aws\n\n{SSM}--b--\n"
    );
    let utf16 = format!("\u{feff}{SSM}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        SSM.into(),
        format!("{SSM}# was {CODE}\n").into_bytes(),
        SSM.replace(CODE, r#""replace-with-your-cod\x65""#).into_bytes(),
        SSM.replace("activationCode", "ActivationCode").into_bytes(),
        mime.into_bytes(),
        utf16,
    ] {
        let clean = config::without_spent_code(&bytes, |id| id.starts_with("00000000-")).unwrap();
        assert!(!clean.contains("replace-with"), "{clean}");
        let config = config::read_saved(clean.as_bytes(), None).config.unwrap();
        assert!(matches!(config.provider, Provider::Ssm(spent) if spent.has_lost_its_code()));
        assert_eq!(config::without_spent_code(clean.as_bytes(), |_| true), None);
    }
}

#[test]
fn a_code_stays_until_it_is_spent_and_comments_stay_after() {
    assert_eq!(config::without_spent_code(SSM.as_bytes(), |_| false), None);
    let clean = config::without_spent_code(SSM.as_bytes(), |_| true).unwrap();
    assert_eq!(clean, SSM.replace(CODE, "removed-after-registration"));
}

#[test]
fn the_choice_among_pools_is_left_to_the_machine_that_has_the_flag() {
    let pool = |name| {
        format!("---\napiVersion: karpenter.sh/v1\nkind: NodePool\nmetadata: {{name: {name}}}\n")
    };
    let file = [SSM.to_owned(), pool("one"), pool("two")].concat();
    let sent = config::read_to_send(file.as_bytes(), &Overrides::default()).config.unwrap().text;
    assert_eq!(sent.expose(), file);

    let mut machine = Machine::default();
    assert_eq!(machine.read(&file, &Overrides::default(), false).config, None);
    machine.init(&file, &labels(&["karpenter.sh/nodepool=two"]));
    assert_eq!(machine.init(&file, &Overrides::default()).pool.unwrap().name, "two");
}
