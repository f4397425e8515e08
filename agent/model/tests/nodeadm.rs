//! Decisions that exist for nodeadm's sake.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::adoption::{FRAGMENT, Tracker};
use nodegraft_model::components::desire;
use nodegraft_model::config::{Overrides, read};
use nodegraft_model::facts::{Containerd, Facts};
use nodegraft_model::runtime::{self, Source, UPSTREAM, UpgradeLimit};
use nodegraft_model::{Minor, Version, paths};
use support::{config, debian, inputs};

const OLD: Version = Version(1, 6, 20);

fn tracker(containerd: &str) -> Tracker {
    Tracker::parse(format!("Artifacts: {{Containerd: '{containerd}', Kubelet: true}}").as_bytes())
        .unwrap()
}

fn with_old_containerd() -> Facts {
    let containerd =
        Some(Containerd { version: OLD, has_runc: true, has_unit: true, limits_open_files: true });
    Facts { containerd, ..debian() }
}

#[test]
fn adoption_keeps_containerd_and_only_nodeadms_own_may_be_replaced_later() {
    let facts = with_old_containerd();
    for (listed, kept, after_upgrade) in [
        ("distro", Source::Distro, Source::Upstream),
        ("docker", Source::Docker, Source::Upstream),
        ("none", Source::None, Source::None),
        ("", Source::None, Source::None),
    ] {
        let runtime = tracker(listed).runtime(&facts).unwrap();
        assert_eq!((runtime.source(), runtime.version(&facts)), (kept, Some(OLD)));
        let next = runtime::upgraded(&runtime, &facts, Minor(1, 34), UPSTREAM);
        assert_eq!(next.source(), after_upgrade);
    }
    assert!(tracker("distro").runtime(&debian()).is_none());
}

#[test]
fn containerds_settings_are_taken_over_only_where_nodeadm_would_replace_them() {
    let has =
        |listed, extra, path: &str| tracker(listed).settings(&config(extra)).contains(&path.into());
    assert!(has("distro", "", paths::CONTAINERD_CONFIG));
    assert!(!has("none", "", paths::CONTAINERD_CONFIG));
    assert!(has("none", "  containerd: {config: 'oom_score = 1'}\n", FRAGMENT));
    assert!(!has("none", "", FRAGMENT));
    assert!(!has("none", "  containerd: {config: 'oom_score = 1'}\n  skip: [config]\n", FRAGMENT));
}

#[test]
fn a_skip_can_hold_containerd_to_its_major_version() {
    let [old, patched, new] = [OLD, Version(1, 7, 28), Version(2, 3, 4)].map(Some);
    assert!(
        UpgradeLimit::SameMajor.allows(old, patched) && !UpgradeLimit::SameMajor.allows(old, new)
    );
    assert!(UpgradeLimit::Any.allows(old, new) && !UpgradeLimit::None.allows(old, patched));
}

#[test]
fn version_skew_can_be_skipped() {
    let ahead = |extra| {
        let mut inputs = inputs(debian(), extra);
        inputs.cluster.as_mut().unwrap().version = Minor(1, 33);
        desire(&inputs).map(drop)
    };
    assert!(ahead("").unwrap_err().what.contains("cannot run in a cluster"));
    assert_eq!(ahead("  skip: [kubelet-version-skew-validation]\n"), Ok(()));
}

fn with_flags(items: &[&str]) -> String {
    format!("  kubelet: {{flags: {}}}\n", serde_json::to_string(items).unwrap())
}

#[test]
fn quotes_within_a_list_are_dropped_as_systemd_drops_them_for_nodeadm() {
    for (quoted, plain) in [
        (&[r#"--node-labels=a/b="r-7",c='d',e="""#][..], "--node-labels=a/b=r-7,c=d,e="),
        (&[r#"--node-labels="a=b","c=d""#], "--node-labels=a=b,c=d"),
        (&["--node_labels", r#"a="b""#], "--node-labels=a=b"),
        (&[r#"--register-with-taints=a="b":NoSchedule"#], "--register-with-taints=a=b:NoSchedule"),
        (&[r#"--kube-reserved=cpu="1" --v=2"#], "--kube-reserved=cpu=1 --v=2"),
    ] {
        let read = config(&with_flags(quoted));
        let expected = config(&with_flags(&[plain]));
        assert_eq!(read.kubelet, expected.kubelet);
        assert_eq!(read.labels, expected.labels);
        assert_eq!(read.taints, expected.taints);
    }
    assert_eq!(config(&with_flags(&[r#"--node-labels=rack="r-7""#])).labels["rack"], "r-7");
}

#[test]
fn other_quotes_stay_text() {
    let path = r#"/srv/"a"/it's"#;
    let flag = format!("--root-dir={path}");
    assert_eq!(config(&with_flags(&[&flag])).kubelet.flag("root-dir"), Some(path));

    let unclosed = format!("{}{}", support::SSM, with_flags(&[r#"--node-labels=a="b"#]));
    let errors = read(unclosed.as_bytes(), &Overrides::default()).errors;
    assert!(errors[0].cause.contains("not a valid value"), "{errors:?}");
}
