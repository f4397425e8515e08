//! What holds for any machine, any series of edits and any text.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::components::{Inputs, desire};
use nodegraft_model::facts::{Facts, Firewall};
use nodegraft_model::ledger::Prior;
use nodegraft_model::os::{Arch, Os};
use nodegraft_model::resource::{Kind, Observed};
use nodegraft_model::runtime::Offers;
use nodegraft_model::{Digest, Minor, removal};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use support::{World, config, debian, facts, inputs, inputs_at, text_of};
use test_support::property::{check, text};

const SYSTEMS: [(&str, &str); 5] =
    [("debian", "12"), ("ubuntu", "24.04"), ("rhel", "8.10"), ("rocky", "10.0"), ("amzn", "2023")];
const SETTINGS: [&[&str]; 5] = [
    &["node: {zone: a}", "node: {labels: {a: b, c: d}, taints: ['a=b:NoSchedule']}"],
    &["kubelet: {config: {maxPods: 20}}", "kubelet: {flags: [--v=4]}"],
    &["containerd: {config: 'oom_score = 1'}", "containerd: {source: upstream}"],
    &["proxy: {https: 'http://proxy.test:3128'}", "proxy: {caFile: /ca, http: 'http://b.test:1'}"],
    &["repair: {mode: report}"],
];

/// More than any plan has resources.
const MAX_RESOURCES: usize = 128;

fn machine() -> impl Strategy<Value = Facts> {
    let arch = select(&[Arch::Amd64, Arch::Arm64]);
    let firewall = select(&[None, Some(Firewall::Ufw), Some(Firewall::Firewalld)]);
    (select(&SYSTEMS), arch, firewall, any::<[bool; 3]>()).prop_map(
        |((id, version), arch, firewall, [fips, selinux, apparmor])| {
            let os = Os::identify(id, version, id).unwrap();
            Facts { firewall, fips, selinux, apparmor, ..facts(os, arch) }
        },
    )
}

/// One step in a machine's history.
#[derive(Debug)]
struct Edit {
    settings: [Option<&'static str>; SETTINGS.len()],
    version: Minor,
    resolver_stub: bool,
    /// How much of the plan is applied before the first attempt is interrupted.
    interruption: Index,
}

fn edit() -> impl Strategy<Value = Edit> {
    let settings = SETTINGS.map(|choices| option::of(select(choices)));
    (settings, select(&[28, 30, 34, 35]), any::<bool>(), any::<Index>()).prop_map(
        |(settings, minor, resolver_stub, interruption)| Edit {
            settings,
            version: Minor(1, minor),
            resolver_stub,
            interruption,
        },
    )
}

impl Edit {
    fn inputs(&self, machine: &Facts) -> Inputs {
        let extra: String =
            self.settings.iter().flatten().map(|line| format!("  {line}\n")).collect();
        let facts = Facts { resolver_stub: self.resolver_stub, ..machine.clone() };
        inputs_at(self.version, facts, config(&extra), &Offers::default())
    }

    /// A reconcile that is interrupted, then a whole one.
    fn apply(&self, world: &mut World, machine: &Facts) {
        let inputs = self.inputs(machine);
        let plan = world.plan(&inputs);
        for change in &plan[..self.interruption.index(plan.len() + 1)] {
            world.apply(change);
        }
        world.converge(&inputs);
    }
}

#[test]
fn a_second_plan_is_empty_after_any_edit_damage_or_interruption() {
    let damage = vec(prop::bool::weighted(0.125), MAX_RESOURCES);
    check(60, (machine(), vec((damage, edit()), 1..4)), |(machine, history)| {
        let mut world = World::default();
        for (damage, edit) in history {
            let mut is_lost = damage.into_iter();
            world.observed.retain(|_, _| !is_lost.next().unwrap());
            edit.apply(&mut world, &machine);
            assert_eq!(world.plan(&edit.inputs(&machine)), []);
        }
    });
}

#[test]
fn uninstall_undoes_init_and_every_edit_since() {
    let existing_files = vec(option::of(any::<[u8; 4]>()), MAX_RESOURCES);
    check(60, (machine(), vec(edit(), 1..4), existing_files), |(machine, history, contents)| {
        let mut world = World::default();
        for (change, content) in world.plan(&history[0].inputs(&machine)).into_iter().zip(contents)
        {
            if change.id.kind == Kind::File
                && let Some(content) = content
            {
                let theirs = Observed::File { digest: Digest::of(content), mode: 0o640, owner: 7 };
                world.observed.insert(change.id, theirs);
            }
        }
        let before = world.observed.clone();
        history.iter().for_each(|edit| edit.apply(&mut world, &machine));
        let has_backups = world.ledger.entries.values().any(|entry| entry.prior != Prior::Absent);
        assert_eq!(has_backups, !before.is_empty());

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
    check(200, (text(), text()), |(key, value)| {
        let key = format!("k{key}");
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

#[test]
fn any_mount_point_is_read_back() {
    check(2000, text(), |name| {
        let point = format!("/{name}");
        let escape = |c: char| match c {
            ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", c as u8),
            _ => c.to_string(),
        };
        let field: String = point.chars().map(escape).collect();
        let points = nodegraft_model::mounts::points(
            format!("2 1 8:1 /a {field} rw - ext4 /dev/a rw\n").as_bytes(),
        );
        assert_eq!(
            points.iter().map(|path| path.as_os_str().as_encoded_bytes()).collect::<Vec<_>>(),
            [point.as_bytes()]
        );
    });
}
