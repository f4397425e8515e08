//! The versions of containerd's configuration format, and the migrations from one to the next.
//!
//! Version 1 has short plugin names, version 2 has one section for CRI, and version 3 splits that
//! section. Version 4 moves the listeners into plugins, which containerd also reads from a file of
//! version 3.

use toml::{Table, Value};

use super::table::{entries, get, merge, put, take, text};

pub const CRI: &str = "io.containerd.grpc.v1.cri";
pub const IMAGES: &str = "io.containerd.cri.v1.images";
pub const RUNTIME: &str = "io.containerd.cri.v1.runtime";
pub const GRPC_SERVER: &str = "io.containerd.server.v1.grpc";
pub const RUNC_V2: &str = "io.containerd.runc.v2";
/// Top-level lists that an import adds to and does not replace.
pub const PLUGIN_LISTS: [&str; 2] = ["disabled_plugins", "required_plugins"];

/// Where a file keeps CRI's settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Schema {
    V2,
    V3,
}

pub type Key<'a> = Vec<&'a str>;

impl Schema {
    /// The oldest one that can express the settings.
    pub fn of(settings: &Table) -> Self {
        let has = |plugin| get(settings, &["plugins", plugin]).is_some();
        if has(IMAGES) || has(RUNTIME) { Self::V3 } else { Self::V2 }
    }

    pub fn number(self) -> i64 {
        self.pick(2, 3)
    }

    fn pick<T>(self, in_version_2: T, in_version_3: T) -> T {
        match self {
            Self::V2 => in_version_2,
            Self::V3 => in_version_3,
        }
    }

    pub fn convert(self, settings: &mut Table) {
        if self == Self::V3 {
            to_version_3(settings);
        }
    }

    /// A key of CRI's runtime service.
    pub fn runtime<'a>(self, rest: &[&'a str]) -> Key<'a> {
        [&["plugins", self.pick(CRI, RUNTIME)], rest].concat()
    }

    /// A key of one runtime handler.
    pub fn handler<'a>(self, name: &'a str, rest: &[&'a str]) -> Key<'a> {
        [&self.runtime(&["containerd", "runtimes", name]), rest].concat()
    }

    pub fn handlers(self, settings: &Table) -> Vec<String> {
        let handlers = entries(settings, &self.runtime(&["containerd", "runtimes"]));
        handlers.into_iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn systemd_cgroup(self, handler: &str) -> Key<'_> {
        self.handler(handler, &["options", "SystemdCgroup"])
    }

    pub fn registry(self, key: &str) -> Key<'_> {
        vec!["plugins", self.pick(CRI, IMAGES), "registry", key]
    }

    /// `snapshotter` and the other keys about unpacking images.
    pub fn unpacking(self, key: &str) -> Key<'_> {
        self.pick(vec!["plugins", CRI, "containerd", key], vec!["plugins", IMAGES, key])
    }

    pub fn pause_image(self) -> Key<'static> {
        self.pick(
            vec!["plugins", CRI, "sandbox_image"],
            vec!["plugins", IMAGES, "pinned_images", "sandbox"],
        )
    }
}

/// The name that containerd 2 gives to a plugin of version 1.
fn full_name(plugin: &str) -> String {
    let kind = match plugin {
        _ if plugin.contains('.') => return plugin.to_owned(),
        "aufs" | "btrfs" | "devmapper" | "native" | "overlayfs" | "zfs" => "snapshotter.v1",
        "opt" | "restart" | "tracing" => "internal.v1",
        "bolt" => "metadata.v1",
        "cgroups" => "monitor.v1",
        "linux" => "runtime.v1",
        "otlp" => "tracing.processor.v1",
        "scheduler" => "gc.v1",
        "task" => "runtime.v2",
        _ if plugin.ends_with("-service") => "service.v1",
        _ => "grpc.v1",
    };
    format!("io.containerd.{kind}.{plugin}")
}

/// Rewrites a file of any version so that it means the same in one of version 2 or later.
pub fn modernize(settings: &mut Table) {
    let version = settings.remove("version").and_then(|version| version.as_integer()).unwrap_or(1);
    if let Some(Value::Table(plugins)) = settings.get_mut("plugins") {
        for (name, section) in std::mem::take(plugins) {
            // From version 2 on, containerd reads no section that has a short name.
            if version < 2 || name.contains('.') {
                put(plugins, &[&full_name(&name)], section);
            }
        }
    }
    for list in PLUGIN_LISTS {
        for name in settings.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            if let Value::String(name) = name {
                *name = full_name(name);
            }
        }
    }
    name_old_handlers(settings);
}

/// containerd 1 makes handlers of these two tables, and containerd 2 ignores them.
fn name_old_handlers(settings: &mut Table) {
    let schema = Schema::V2;
    for (table, handler) in
        [("default_runtime", "default"), ("untrusted_workload_runtime", "untrusted")]
    {
        let key = schema.runtime(&["containerd", table]);
        let Some(Value::Table(old)) = take(settings, &key) else { continue };
        if text(&old, &["runtime_type"]).is_none() {
            continue;
        }
        put(settings, &schema.handler(handler, &[]), old.into());
        if handler == "default" {
            put(settings, &schema.runtime(&["containerd", "default_runtime_name"]), handler.into());
        }
    }
}

/// Splits version 2's CRI section the way containerd 2 does.
fn to_version_3(layer: &mut Table) {
    const TO_IMAGES: [&[&str]; 9] = [
        &["containerd", "snapshotter"],
        &["containerd", "disable_snapshot_annotations"],
        &["containerd", "discard_unpacked_layers"],
        &["registry"],
        &["image_decryption"],
        &["max_concurrent_downloads"],
        &["image_pull_progress_timeout"],
        &["image_pull_with_sync_fs"],
        &["stats_collect_period"],
    ];
    const STAYING: [&str; 6] = [
        "disable_tcp_service",
        "enable_tls_streaming",
        "stream_idle_timeout",
        "stream_server_address",
        "stream_server_port",
        "x509_key_pair_streaming",
    ];
    for name in Schema::V2.handlers(layer) {
        if let Some(mode) = take(layer, &Schema::V2.handler(&name, &["sandbox_mode"])) {
            put(layer, &Schema::V2.handler(&name, &["sandboxer"]), mode);
        }
    }
    let Some(Value::Table(mut old)) = take(layer, &["plugins", CRI]) else { return };
    let mut moved = Table::new();
    if let Some(image) = old.remove("sandbox_image") {
        put(&mut moved, &Schema::V3.pause_image(), image);
    }
    for path in TO_IMAGES {
        if let Some(value) = take(&mut old, path) {
            put(&mut moved, &["plugins", IMAGES, path[path.len() - 1]], value);
        }
    }
    for (key, value) in old {
        let plugin = if STAYING.contains(&key.as_str()) { CRI } else { RUNTIME };
        put(&mut moved, &["plugins", plugin, &key], value);
    }
    let own = std::mem::replace(layer, moved);
    merge(layer, own);
}
