//! What becomes of the containerd settings that a machine's owner and its operators have written.
#![allow(clippy::unwrap_used)]

mod support;

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodegraft_model::components::{Inputs, desire};
use nodegraft_model::facts::{Containerd, Facts};
use nodegraft_model::ledger::{Entry, Ledger, Prior};
use nodegraft_model::paths::{CONTAINERD_CONFIG, CONTAINERD_OWNER_CONFIG};
use nodegraft_model::resource::{Id, Observed, Spec};
use nodegraft_model::runtime::fragments::{self, Files};
use nodegraft_model::{Digest, Minor, Result, Version, repair, runtime};
use support::{World, config, debian, inputs, text_of};
use toml::{Table, Value};

const CRI: &str = "io.containerd.grpc.v1.cri";
const IMAGES: &str = "io.containerd.cri.v1.images";
const RUNTIME: &str = "io.containerd.cri.v1.runtime";
const V1_7: Version = Version(1, 7, 28);
const V2_1: Version = Version(2, 1, 5);

/// Files by their path under `/etc/containerd`. `[CRI`, `[IMAGES` and `[RUNTIME` begin sections.
struct Disk(BTreeMap<String, String>);

fn expand(text: &str) -> String {
    let sections = [("[CRI", CRI), ("[IMAGES", IMAGES), ("[RUNTIME", RUNTIME)];
    sections.iter().fold(text.to_owned(), |text, (short, plugin)| {
        text.replace(short, &format!("[plugins.{plugin:?}"))
    })
}

fn disk(files: &[(&str, &str)]) -> Disk {
    let path = |name: &str| PathBuf::from("/etc/containerd").join(name).display().to_string();
    Disk(files.iter().map(|(name, text)| (path(name), expand(text))).collect())
}

impl Files for Disk {
    fn read(&self, path: &str) -> Result<Option<String>> {
        Ok(self.0.get(path).cloned())
    }

    fn glob(&self, pattern: &str) -> Result<Vec<String>> {
        let (start, end) = pattern.split_once('*').unwrap();
        let matches = |path: &&String| {
            let middle = path.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
            middle.is_some_and(|middle| !middle.contains('/'))
        };
        Ok(self.0.keys().filter(matches).cloned().collect())
    }
}

fn facts(version: Version, files: &[(&str, &str)]) -> Result<Facts> {
    let disk = disk(files);
    let main = disk.read(CONTAINERD_CONFIG)?;
    Ok(Facts {
        containerd: Some(Containerd {
            version,
            has_runc: true,
            has_unit: true,
            limits_open_files: true,
        }),
        containerd_config_is_owners: main.is_some(),
        containerd_imports: fragments::imported_by(main.as_deref().unwrap_or_default(), &disk)?,
        containerd_fragments: fragments::collect(main.as_deref(), &disk)?,
        containerd_config: main,
        ..debian()
    })
}

fn with_settings(toml: &str) -> String {
    format!("  containerd: {{config: {:?}}}\n", expand(toml))
}

struct Outcome {
    settings: Table,
    overridden: Vec<String>,
}

impl Outcome {
    fn of(inputs: &Inputs) -> Self {
        let settings = text_of(&desire(inputs).unwrap(), CONTAINERD_CONFIG).parse().unwrap();
        let overrides = inputs.containerd_overrides().into_iter();
        let mut overridden: Vec<_> = overrides.map(|found| found.key).collect();
        overridden.sort();
        Self { settings, overridden }
    }

    /// `key` has slashes between its parts.
    fn get(&self, plugin: &str, key: &str) -> Option<&Value> {
        key.split('/').try_fold(self.settings["plugins"].get(plugin)?, Value::get)
    }

    fn text(&self, plugin: &str, key: &str) -> Option<&str> {
        self.get(plugin, key)?.as_str()
    }

    fn uses_systemd(&self, plugin: &str, handler: &str) -> Option<bool> {
        self.get(plugin, &format!("containerd/runtimes/{handler}/options/SystemdCgroup"))?.as_bool()
    }
}

fn join(version: Version, files: &[(&str, &str)], extra: &str) -> Outcome {
    Outcome::of(&inputs(facts(version, files).unwrap(), extra))
}

fn bare() -> Outcome {
    join(V2_1, &[], "")
}

#[test]
fn cri_is_enabled_and_other_plugins_stay_disabled() {
    let docker = join(V2_1, &[("config.toml", "disabled_plugins = ['cri']")], "");
    assert_eq!(docker.settings, bare().settings);
    assert_eq!(docker.overridden, ["disabled_plugins"]);

    let files = [
        ("config.toml", "imports = ['more.toml']\ndisabled_plugins = ['zfs', 'cri']"),
        ("more.toml", "version = 3\ndisabled_plugins = ['io.containerd.cri.v1.images', 'a.b.c.d']"),
    ];
    let expected = Value::from(vec!["io.containerd.snapshotter.v1.zfs", "a.b.c.d"]);
    assert_eq!(join(V2_1, &files, "").settings["disabled_plugins"], expected);
}

#[test]
fn a_distributions_cni_directory_is_overridden() {
    let stock = "version = 2\n[CRI.cni]\nbin_dir = '/usr/lib/cni'\nconf_dir = '/etc/cni/net.d'\n\
                 [plugins.'io.containerd.internal.v1.opt']\npath = '/var/lib/containerd/opt'";
    let outcome = join(V1_7, &[("config.toml", stock)], "");
    assert_eq!(outcome.text(CRI, "cni/bin_dir"), Some("/opt/cni/bin"));
    assert_eq!(outcome.overridden, ["cni.bin_dir"]);
    assert!(outcome.get("io.containerd.internal.v1.opt", "path").is_some());
}

#[test]
fn the_defaults_of_version_2_hide_none_of_ours() {
    let dump = "version = 2\nroot = '/var/lib/containerd'\ndisabled_plugins = []\n\
        [CRI]\nsandbox_image = 'registry.k8s.io/pause:3.8'\nsystemd_cgroup = false\nenable_cdi = false\n\
        [CRI.containerd]\nsnapshotter = 'overlayfs'\ndefault_runtime_name = 'runc'\n\
        [CRI.containerd.default_runtime]\nruntime_type = ''\n\
        [CRI.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n\
        options = { SystemdCgroup = false, BinaryName = 'crun' }\n\
        [CRI.registry]\nconfig_path = ''\n[CRI.registry.mirrors]\n[CRI.registry.configs]";
    let outcome = join(V1_7, &[("config.toml", dump)], "  nvidia: {devicePlugin: true}\n");
    for key in ["sandbox_image", "registry/config_path"] {
        assert_eq!(outcome.get(CRI, key), bare().get(CRI, key));
    }
    assert_eq!(outcome.uses_systemd(CRI, "runc"), Some(true));
    assert_eq!(outcome.get(CRI, "enable_cdi"), Some(&true.into()));
    assert_eq!(outcome.text(CRI, "containerd/runtimes/runc/options/BinaryName"), Some("crun"));
    assert_eq!(
        outcome.overridden,
        ["containerd.runtimes.runc.options.SystemdCgroup", "enable_cdi", "sandbox_image"]
    );
}

#[test]
fn the_defaults_of_versions_3_and_4_hide_none_of_ours() {
    let dump = "version = 4\n[IMAGES.pinned_images]\nsandbox = 'registry.k8s.io/pause:3.10'\n\
        [RUNTIME.cni]\nbin_dir = ''\nbin_dirs = ['/opt/cni/bin']\n\
        [plugins.'io.containerd.server.v1.grpc']\naddress = '/run/mine.sock'\ngid = 999";
    let outcome = join(Version(2, 3, 4), &[("config.toml", dump)], "");
    assert_eq!(outcome.settings["version"].as_integer(), Some(3));
    assert_eq!(outcome.text(IMAGES, "pinned_images/sandbox"), bare().text(CRI, "sandbox_image"));
    assert_eq!(outcome.get(RUNTIME, "cni/bin_dirs"), None);
    assert_eq!(outcome.get("io.containerd.server.v1.grpc", "address"), None);
    assert_eq!(outcome.get("io.containerd.server.v1.grpc", "gid"), Some(&999.into()));
    assert_eq!(outcome.overridden, ["address", "pinned_images.sandbox"]);
}

#[test]
fn version_1_is_translated() {
    let old = "[plugins.cri]\nsystemd_cgroup = true\n\
        [plugins.cri.containerd]\nsnapshotter = 'zfs'\n\
        [plugins.cri.containerd.default_runtime]\nruntime_type = 'io.containerd.runtime.v1.linux'\n\
        [plugins.cri.containerd.untrusted_workload_runtime]\nruntime_type = 'io.containerd.kata.v2'\n\
        [plugins.cri.registry.mirrors.'docker.io']\nendpoint = ['https://m.test']\n\
        [plugins.devmapper]\npool_name = 'pool'";
    let outcome = join(V1_7, &[("config.toml", old)], "");
    assert!(outcome.get(CRI, "registry/mirrors/docker.io/endpoint").is_some());
    assert_eq!(outcome.text(CRI, "containerd/snapshotter"), Some("zfs"));
    assert_eq!(outcome.text("io.containerd.snapshotter.v1.devmapper", "pool_name"), Some("pool"));
    assert!(outcome.get(CRI, "containerd/runtimes/untrusted").is_some());
    assert_eq!(outcome.text(CRI, "containerd/default_runtime_name"), Some("runc"));
    assert_eq!(outcome.overridden, ["containerd.default_runtime_name", "systemd_cgroup"]);

    let ignored = join(V2_1, &[("config.toml", &format!("version = 2\n{old}"))], "");
    assert_eq!(ignored.settings, bare().settings);
}

#[test]
fn imports_are_followed_in_containerds_order() {
    let files = [
        ("config.toml", "imports = ['./site/*.toml', '/srv/c.toml', '*.toml', 'config.d/*.toml']"),
        ("site/a.toml", "imports = ['../deep/d.toml', '../config.toml']"),
        ("site/b.toml", "imports = ['a.toml']"),
        ("site/notes.txt", "no TOML"),
        ("/srv/c.toml", "imports = ['/nowhere/*.toml']"),
        ("deep/d.toml", ""),
        ("config.owner.toml", "left by a join that was cut off"),
        ("conf.d/99-operator.toml", "imports = ['/srv/e.toml', '/srv/c.toml']"),
        ("/srv/e.toml", ""),
        ("config.d/10-mine.toml", ""),
    ];
    let found = facts(V2_1, &files).unwrap().containerd_fragments;
    let names: Vec<_> =
        found.iter().map(|(path, _)| path.trim_start_matches("/etc/containerd/")).collect();
    let expected = "config.owner.toml site/a.toml site/b.toml /srv/c.toml deep/d.toml \
                    conf.d/99-operator.toml /srv/e.toml config.d/10-mine.toml";
    assert_eq!(names.join(" "), expected);
    assert!(!join(V2_1, &files, "").settings.contains_key("imports"));

    let watched = fragments::watched(&found);
    for path in ["/etc/containerd/site/*", "/etc/containerd/conf.d/*", "/nowhere/*", "/srv/e.toml"]
    {
        assert!(watched.contains(&path.into()), "{path}");
    }
}

#[test]
fn an_error_names_its_file_and_no_secret() {
    for (text, cause) in [
        ("\npassword = \"hunter2", "line 2"),
        ("imports = ['gone.toml']", "/etc/containerd/gone.toml"),
        ("imports = 'one.toml'", "not a list"),
    ] {
        let problem = facts(V2_1, &[("config.toml", text)]).unwrap_err();
        assert!(problem.what.ends_with(CONTAINERD_CONFIG), "{problem}");
        assert!(problem.cause.contains(cause) && !problem.cause.contains("hunter2"), "{problem}");
    }
    let too_new = facts(V1_7, &[("config.toml", "version = 3\n[IMAGES]\nsnapshotter = 'zfs'")]);
    let problem = desire(&inputs(too_new.unwrap(), "")).unwrap_err();
    assert!(problem.what.ends_with(CONTAINERD_CONFIG), "{problem}");
}

#[test]
fn the_data_stays_where_that_containerd_has_it() {
    let files = [
        (
            "config.toml",
            "version = 2\nimports = ['a.toml', 'b.toml']\n[CRI.containerd]\nsnapshotter = 'zfs'",
        ),
        ("a.toml", "root = '/data'"),
        ("b.toml", "version = 2\nroot = ''\n[CRI]\nenable_selinux = true"),
        ("conf.d/never-imported.toml", "root = '/elsewhere'"),
    ];
    // containerd 1 lets the import replace the section that names zfs.
    for (version, snapshotter) in [(V1_7, None), (V2_1, Some("zfs"))] {
        let outcome = join(version, &files, "");
        assert_eq!(outcome.settings["root"].as_str(), Some("/data"));
        assert_eq!(outcome.text(CRI, "containerd/snapshotter"), snapshotter);
        assert!(outcome.overridden.contains(&"root".into()));
    }
}

#[test]
fn mirrors_and_a_hosts_directory_are_never_both_set() {
    let mirror = "[CRI.registry.mirrors.'docker.io']\nendpoint = ['https://m.test']";
    let tls = "[CRI.registry.configs.'m.test'.tls]\nca_file = '/ca'";
    let directory = "[CRI.registry]\nconfig_path = '/srv/hosts'";
    for (owners, explicit, config_path, overridden) in [
        (mirror, "", "", None),
        (tls, "", "", None),
        (directory, "", "/srv/hosts", None),
        (directory, mirror, "", Some("registry.config_path")),
        (mirror, directory, "/srv/hosts", Some("registry.mirrors")),
        (tls, directory, "/srv/hosts", Some("registry.configs.m.test.tls")),
    ] {
        let outcome = join(V1_7, &[("config.toml", owners)], &with_settings(explicit));
        assert_eq!(outcome.text(CRI, "registry/config_path"), Some(config_path));
        assert_eq!(outcome.overridden, Vec::from_iter(overridden));
        let inline = ["registry/mirrors", "registry/configs/m.test/tls"];
        let has_inline = inline.iter().any(|key| outcome.get(CRI, key).is_some());
        assert_eq!(has_inline, config_path.is_empty());
    }
}

#[test]
fn tls_settings_that_containerd_2_ignores_are_listed_and_displace_nothing() {
    let tls = "[CRI.registry.configs.'m.test'.tls]\nca_file = '/ca'";
    let owners = format!("[CRI.registry]\nconfig_path = '/srv/hosts'\n{tls}");
    let outcome = join(V2_1, &[("config.toml", &owners)], &with_settings(tls));
    assert_eq!(outcome.text(CRI, "registry/config_path"), Some("/srv/hosts"));
    let outcome = join(V2_1, &[("config.toml", &owners)], "");
    assert_eq!(outcome.overridden, ["registry.configs.m.test.tls"]);
}

/// NVIDIA's toolkit copies the whole section that is in force.
const TOOLKIT: &str = "version = 2\n[CRI]\nsandbox_image = 'old.test/pause'\nmax_concurrent_downloads = 3\n\
    [CRI.containerd]\ndefault_runtime_name = 'nvidia'\nsnapshotter = 'overlayfs'\n\
    [CRI.containerd.runtimes.nvidia]\nruntime_type = 'io.containerd.runc.v2'\n\
    options = { BinaryName = '/usr/local/nvidia/toolkit/nvidia-container-runtime' }\n\
    [CRI.containerd.runtimes.kata]\nruntime_type = 'io.containerd.kata.v2'";

#[test]
fn an_operators_runtime_is_kept_and_hides_no_later_edit() {
    let files = [("conf.d/99-nvidia.toml", TOOLKIT)];
    let outcome = join(V1_7, &files, &with_settings("[CRI]\nmax_concurrent_downloads = 9"));
    assert_eq!(outcome.text(CRI, "containerd/default_runtime_name"), Some("nvidia"));
    assert_eq!(outcome.get(CRI, "max_concurrent_downloads"), Some(&9.into()));
    assert_eq!(outcome.uses_systemd(CRI, "nvidia"), Some(true));
    assert_eq!(outcome.uses_systemd(CRI, "kata"), None);
    assert_eq!(outcome.overridden, ["sandbox_image"]);

    let after = facts(V1_7, &files).unwrap().containerd_fragments;
    assert_eq!(repair::check_edit((&config(""), &[]), (&config(""), &after)), Ok(()));
}

#[test]
fn settings_for_nodegraft_may_set_a_nodes_keys() {
    let mine = "[CRI]\nsandbox_image = 'old.test/pause'\n\
                [CRI.containerd.runtimes.runc.options]\nSystemdCgroup = false";
    let outcome = join(V1_7, &[("conf.d/99-nvidia.toml", TOOLKIT), ("config.d/a.toml", mine)], "");
    assert_eq!(outcome.text(CRI, "sandbox_image"), Some("old.test/pause"));
    assert_eq!(outcome.uses_systemd(CRI, "nvidia"), Some(false));
    assert!(outcome.overridden.is_empty());
}

#[test]
fn the_owners_file_is_copied_once_and_then_left_to_its_owner() {
    let text = "[plugins.cri.containerd.runtimes.a.options]\nLicence = 'private'";
    let mut world = World::default();
    let first = inputs(facts(V2_1, &[("config.toml", text)]).unwrap(), "");
    let plan = world.plan(&first);
    let change = |path| plan.iter().find(|change| change.id == Id::file(path)).unwrap();
    assert!(change(CONTAINERD_CONFIG).after.contains(&Id::file(CONTAINERD_OWNER_CONFIG)));
    for path in [CONTAINERD_CONFIG, CONTAINERD_OWNER_CONFIG] {
        let spec = &change(path).resource.as_ref().unwrap().spec;
        assert!(matches!(spec, Spec::File { mode: 0o600, .. }), "{path}");
    }
    world.converge(&first);

    let edited = Observed::File { digest: Digest::of("edited"), mode: 0o640, owner: 0 };
    world.observed.insert(Id::file(CONTAINERD_OWNER_CONFIG), edited);
    let later = inputs(facts(V2_1, &[("config.owner.toml", text)]).unwrap(), "");
    assert_eq!(world.plan(&later), []);

    let skipped = inputs(first.facts, "  skip: [config]\n");
    assert_eq!(skipped.containerd_config_to_keep(), None);
}

#[test]
fn config_toml_is_the_owners_until_nodegraft_has_replaced_it() {
    let ours = text_of(&desire(&inputs(debian(), "")).unwrap(), CONTAINERD_CONFIG).to_owned();
    let written = Entry { digest: Some(Digest::of(&ours)), ..Entry::new("", Prior::Absent) };
    let adopted = Entry::new("nodeadm", Prior::Absent);
    for (text, entry, expected) in [
        (Some("version = 2"), None, true),
        (Some("version = 2"), Some(adopted), true),
        (Some("version = 2"), Some(written), false),
        (Some(ours.as_str()), None, false),
        (None, None, false),
    ] {
        let facts = Facts { containerd_config: text.map(Into::into), ..debian() };
        let entries = entry.map(|entry| (Id::file(CONTAINERD_CONFIG), entry)).into_iter().collect();
        let ledger = Ledger { entries, ..Ledger::default() };
        assert_eq!(
            nodegraft_model::ownership::config_is_owners(&facts, &ledger),
            expected,
            "{text:?}"
        );
    }
}

#[test]
fn nodeadms_own_file_changes_nothing_and_a_hand_edit_of_it_is_kept() {
    let pause = bare().text(CRI, "sandbox_image").unwrap().to_owned();
    let plain = format!(
        "version = 2\nroot = '/var/lib/containerd'\nimports = ['/etc/containerd/config.d/*.toml']\n\
         [grpc]\naddress = '/run/containerd/containerd.sock'\n[CRI]\nsandbox_image = '{pause}'\n\
         [CRI.registry]\nconfig_path = '/etc/containerd/certs.d:/etc/docker/certs.d'\n\
         [CRI.containerd.runtimes.runc.options]\nSystemdCgroup = true\n"
    );
    let outcome = join(V1_7, &[("config.toml", &plain)], "");
    assert_eq!((outcome.settings, outcome.overridden), (bare().settings, vec![]));
    let edited = format!("{plain}[CRI.containerd.runtimes.nvidia]\nruntime_type = 'a'\n");
    let outcome = join(V1_7, &[("config.toml", &edited)], "");
    assert_eq!(outcome.text(CRI, "containerd/runtimes/nvidia/runtime_type"), Some("a"));
}

#[test]
fn only_lost_registries_and_runtimes_count_as_dropped() {
    let mirror = "[CRI.registry.mirrors.'docker.io']\nendpoint = ['https://m.test']";
    let differs = |original, moved| {
        let node = inputs(facts(V2_1, &[("config.d/moved.toml", moved)]).unwrap(), "");
        let then = facts(V2_1, &[("config.toml", original), ("config.d/moved.toml", moved)]);
        node.containerd_would_differ(&then.unwrap().containerd_fragments)
    };
    assert!(differs(mirror, "") && differs(TOOLKIT, ""));
    assert!(!differs(mirror, mirror));
    assert!(!differs("disabled_plugins = ['cri']\n[debug]\nlevel = 'warn'", ""));
}

#[test]
fn a_shared_containerd_is_not_shadowed_unasked() {
    let old = facts(Version(1, 6, 20), &[]).unwrap();
    assert_eq!(runtime::check_not_shared(&[], &old, Minor(1, 34)), Ok(()));
    let problem = runtime::check_not_shared(&["Docker".into()], &old, Minor(1, 34)).unwrap_err();
    assert!(problem.cause.contains("1.6.20") && problem.cause.contains("Docker"), "{problem}");
    assert!(problem.fix.contains("spec.containerd.source"), "{problem}");
}

#[test]
fn a_move_to_containerd_2_waits_until_no_registry_needs_its_old_tls_settings() {
    let files =
        [("config.toml", "version = 2\n[CRI.registry.configs.'m.test'.tls]\nca_file = '/ca'")];
    let join_with = |source| {
        let settings = format!("  containerd: {{source: {source}}}\n");
        desire(&inputs(facts(V1_7, &files).unwrap(), &settings)).map(drop)
    };
    assert!(join_with("upstream").unwrap_err().cause.contains("m.test"));
    assert_eq!(join_with("none"), Ok(()));
}

#[test]
fn a_drop_ins_copy_of_credentials_does_not_hide_the_owners_edit() {
    let credentials = |password| {
        format!("version = 2\n[CRI.registry.configs.'m.test'.auth]\npassword = '{password}'")
    };
    let [new, copied] = ["rotated", "stale"].map(credentials);
    let files = [("config.owner.toml", &*new), ("conf.d/99-nvidia.toml", &*copied)];
    let desired = desire(&inputs(facts(V2_1, &files).unwrap(), "")).unwrap();
    let text = text_of(&desired, CONTAINERD_CONFIG);
    assert!(text.contains("rotated") && !text.contains("stale"), "{text}");
}

#[test]
fn drop_ins_that_were_never_read_wait_for_an_import() {
    let disk = disk(&[("conf.d/99-old.toml", "version = 2"), ("config.d/own.toml", "")]);
    let count = |config| fragments::collect_once_imported(config, &disk).unwrap().len();
    assert_eq!(count("version = 2"), 1);
    assert_eq!(count("imports = ['/etc/containerd/conf.d/*.toml']"), 2);
}
