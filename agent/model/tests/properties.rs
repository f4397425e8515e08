//! What holds for any machine, any series of edits and any text.
#![allow(clippy::unwrap_used)]

mod support;

use kit::random::{Rng, cases, pick, text};
use nodegraft_model::components::{Inputs, desire};
use nodegraft_model::facts::Firewall;
use nodegraft_model::ledger::Origin;
use nodegraft_model::os::{Arch, Os};
use nodegraft_model::resource::{Kind, Observed};
use nodegraft_model::runtime::Offers;
use nodegraft_model::{Digest, Minor, removal};
use support::{World, config, debian, facts, inputs, inputs_at, text_of};

const SYSTEMS: [(&str, &str); 5] =
    [("debian", "12"), ("ubuntu", "24.04"), ("rhel", "8.10"), ("rocky", "10.0"), ("amzn", "2023")];
const SETTINGS: [&[&str]; 5] = [
    &["node: {zone: a}", "node: {labels: {a: b, c: d}, taints: ['a=b:NoSchedule']}"],
    &["kubelet: {config: {maxPods: 20}}", "kubelet: {flags: [--v=4]}"],
    &["containerd: {config: 'oom_score = 1'}", "containerd: {source: upstream}"],
    &["proxy: {https: 'http://proxy.test:3128'}", "proxy: {caFile: /ca, http: 'http://b.test:1'}"],
    &["repair: {mode: report}"],
];

/// One machine's inputs over time.
fn history(random: &mut Rng) -> Vec<Inputs> {
    let (id, version) = pick(random, &SYSTEMS);
    let arch = *pick(random, &[Arch::Amd64, Arch::Arm64]);
    let mut facts = facts(Os::identify(id, version, id).unwrap(), arch);
    facts.firewall = *pick(random, &[None, Some(Firewall::Ufw), Some(Firewall::Firewalld)]);
    (facts.fips, facts.selinux, facts.apparmor) = (random.bool(), random.bool(), random.bool());
    let count = random.usize(1..4);
    let edit = |_| {
        let chosen = SETTINGS.iter().filter_map(|one| one.get(random.usize(..3)));
        let extra: String = chosen.map(|line| format!("  {line}\n")).collect();
        let version = Minor(1, *pick(random, &[28, 30, 34, 35]));
        facts.resolver_stub = random.bool();
        inputs_at(version, facts.clone(), config(&extra), &Offers::default())
    };
    (0..count).map(edit).collect()
}

/// A pass that is cut off somewhere, then a whole one.
fn converge(world: &mut World, inputs: &Inputs, random: &mut Rng) {
    let plan = world.plan(inputs);
    plan[..random.usize(..=plan.len())].iter().for_each(|change| world.apply(change));
    world.converge(inputs);
}

#[test]
fn a_second_plan_is_empty_after_any_edit_damage_or_interruption() {
    cases(60, |random| {
        let mut world = World::default();
        for inputs in history(random) {
            world.observed.retain(|_, _| random.u8(..8) > 0);
            converge(&mut world, &inputs, random);
            assert_eq!(world.plan(&inputs), []);
        }
    });
}

#[test]
fn uninstall_undoes_init_and_every_edit_since() {
    cases(60, |random| {
        let (history, mut world) = (history(random), World::default());
        for change in World::default().plan(&history[0]) {
            if change.id.kind == Kind::File && random.bool() {
                let theirs =
                    Observed::File { digest: Digest::of(text(random)), mode: 0o640, owner: 7 };
                world.observed.insert(change.id, theirs);
            }
        }
        let before = world.observed.clone();
        history.iter().for_each(|inputs| converge(&mut world, inputs, random));
        assert!(world.ledger.entries.values().any(|entry| entry.origin != Origin::Absent));

        removal::plan(&world.ledger, false).iter().for_each(|change| world.apply(change));
        // Labels go with the Node. Others may have come to use a module or a package.
        world
            .observed
            .retain(|id, _| !matches!(id.kind, Kind::Label | Kind::Module | Kind::Packages));
        assert_eq!(world.observed, before);
    });
}

/// As a YAML string in which everything is escaped.
fn escaped(text: &str) -> String {
    format!("\"{}\"", text.chars().map(|c| format!("\\U{:08x}", u32::from(c))).collect::<String>())
}

#[test]
fn any_text_reaches_containerds_and_kubelets_settings() {
    cases(200, |random| {
        let (key, value) = (format!("k{}", text(random)), text(random));
        let table = toml::Table::from_iter([(key.clone(), value.clone().into())]);
        let extra = format!(
            "  containerd: {{config: {}}}\n  kubelet: {{config: {{podLogsDir: {}}}}}\n",
            escaped(&format!("[timeouts]\n{table}")),
            escaped(&value)
        );
        let desired = desire(&inputs(debian(), &extra)).unwrap();
        let toml: toml::Table = text_of(&desired, "/etc/containerd/config.toml").parse().unwrap();
        assert_eq!(toml["timeouts"][&key].as_str(), Some(&*value));
        let json = text_of(&desired, "/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf");
        assert_eq!(serde_json::from_str::<serde_json::Value>(json).unwrap()["podLogsDir"], value);
    });
}
