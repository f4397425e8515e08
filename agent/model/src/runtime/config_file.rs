//! containerd's one configuration file.
//!
//! All settings are merged here and not imported, because an import into containerd 1.x replaces a
//! plugin's whole section. The file has version 2 unless a layer uses the keys of version 3. Then
//! everything is moved to those, since containerd silently drops keys of the other version.
//!
//! Later layers win: our defaults, the inherited files, `spec.containerd.config`, and `config.d`.
//! `conf.d` comes that early because NVIDIA's toolkit copies the whole CRI section into its file,
//! where the old values would hide every later edit.

use toml::{Table, Value};

use super::Runtime;
use super::fragments::{self, Fragment};
use super::inherited::{self, Inherited, Layer, Override};
use super::schema::{CRI, GRPC_SERVER, Schema};
use super::table::{entries, get, is_empty, merge, put, stated, take, text};
use crate::render::HEADER;
use crate::{Problem, Result, Version, paths};

const HOSTS_DIRECTORY: &str = "/etc/containerd/certs.d";
const HOSTS_DIRECTORIES: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";

/// The settings that running containers depend on. Inherited files cannot change them.
pub fn disruptive_settings(
    config: &Table,
    files: &[Fragment],
) -> [(&'static str, Option<String>); 4] {
    let explicit = files.iter().filter(|(path, _)| !fragments::is_inherited(path));
    let layers = explicit.filter_map(|(_, text)| text.parse().ok());
    let all = merged([config.clone()].into_iter().chain(layers), Schema::V3);
    let cgroupfs = get(&all, &Schema::V3.systemd_cgroup("runc"))
        .filter(|value| value.as_bool() == Some(false));
    let [root, state, snapshotter] =
        inherited::storage_keys(Schema::V3).map(|key| text(&all, &key).map(str::to_owned));
    [
        ("root", root),
        ("state", state),
        ("snapshotter", snapshotter),
        ("SystemdCgroup", cgroupfs.map(Value::to_string)),
    ]
}

/// Two sets of settings as one, in which `over` wins.
pub fn laid_under(base: Table, over: Table) -> Table {
    let has_v3_keys = [&base, &over].iter().any(|layer| Schema::of(layer) == Schema::V3);
    merged([base, over], if has_v3_keys { Schema::V3 } else { Schema::V2 })
}

fn merged(layers: impl IntoIterator<Item = Table>, schema: Schema) -> Table {
    let mut all = Table::new();
    for mut layer in layers {
        schema.convert(&mut layer);
        merge(&mut all, layer);
    }
    all
}

pub struct Sources<'a> {
    pub runtime: &'a Runtime,
    pub version: Option<Version>,
    pub pause_image: &'a str,
    pub nvidia: bool,
    /// `spec.containerd.config`.
    pub config: &'a Table,
    pub fragments: &'a [Fragment],
    /// The owner's settings are still in `config.toml`, and not yet in its copy.
    pub config_is_owners: bool,
}

pub struct Rendered {
    pub text: String,
    /// The pause image in force, which a layer may have changed.
    pub pause_image: String,
    pub socket: String,
    pub overrides: Vec<Override>,
    /// Only root may read the file.
    pub is_private: bool,
    /// The registries whose inherited `tls` settings this containerd does not read.
    pub ignored_tls: Vec<String>,
    settings: Table,
}

impl Rendered {
    pub fn has_inline_mirrors(&self) -> bool {
        stated(&self.settings, &Schema::of(&self.settings).registry("mirrors")).is_some()
    }

    pub fn has_hosts_directory(&self) -> bool {
        stated(&self.settings, &Schema::of(&self.settings).registry("config_path")).is_some()
    }

    /// Where images come from, and the names of the runtime handlers.
    pub fn registries_and_handlers(&self) -> (Vec<Option<&Value>>, Vec<String>) {
        let schema = Schema::of(&self.settings);
        let is_ours =
            |value: &Value| matches!(value.as_str(), Some(HOSTS_DIRECTORY | HOSTS_DIRECTORIES));
        let registries = ["mirrors", "configs", "auths", "headers", "config_path"].map(|key| {
            stated(&self.settings, &schema.registry(key)).filter(|value| !is_ours(value))
        });
        (registries.into(), schema.handlers(&self.settings))
    }
}

pub fn render(sources: &Sources<'_>) -> Result<Rendered> {
    let mut layers = Vec::new();
    let mut explicit =
        vec![Layer { path: "spec.containerd.config".into(), settings: sources.config.clone() }];
    for fragment @ (path, text) in sources.fragments {
        if fragments::is_inherited(path) {
            layers.push(Layer::parse(fragment)?);
        } else {
            explicit.push(Layer { path: path.clone(), settings: fragments::parse(path, text)? });
        }
    }
    let schema = choose_schema(layers.iter().chain(&explicit), sources)?;
    let explicit = merged(explicit.into_iter().map(|layer| layer.settings), schema);
    let mut inherited = Inherited::merge(layers, schema);
    inherited.remove_node_keys(&explicit);
    let mut ignored_tls = Vec::new();
    if sources.version.is_some_and(|version| version.0 >= 2) {
        ignored_tls = hosts_with_tls(&inherited.settings, schema);
    }
    if sources.nvidia {
        inherited.remove(&schema.runtime(&["enable_cdi"]));
    }

    let mut defaults = vec![base(sources)];
    if sources.nvidia {
        defaults.push(for_nvidia());
    }
    let mut settings = merged(defaults, schema);
    let hosts = hosts_directories(&mut inherited, &explicit, schema, sources.version);
    put(&mut settings, &schema.registry("config_path"), hosts.into());
    // CRI does not load with both keys.
    if get(&explicit, &schema.runtime(&["cni", "bin_dirs"])).is_some() {
        take(&mut settings, &schema.runtime(&["cni", "bin_dir"]));
    }
    merge(&mut settings, inherited.settings.clone());
    let driver = get(&explicit, &schema.systemd_cgroup("runc")).cloned().unwrap_or(true.into());
    for handler in inherited.runc_handlers() {
        put(&mut settings, &schema.systemd_cgroup(&handler), driver.clone());
    }
    merge(&mut settings, explicit);
    settings.insert("version".into(), schema.number().into());

    let overrides = inherited.overrides(&settings);
    let socket = text(&settings, &["plugins", GRPC_SERVER, "address"])
        .or(text(&settings, &["grpc", "address"]));
    let body = settings.to_string();
    // An inherited file may have been private for a reason that no key's name tells.
    let is_private = mentions_credentials(&body) || !inherited.settings.values().all(is_empty);
    Ok(Rendered {
        text: header(&overrides) + &body,
        pause_image: text(&settings, &schema.pause_image()).unwrap_or(sources.pause_image).into(),
        socket: socket.unwrap_or_default().into(),
        overrides,
        is_private,
        ignored_tls,
        settings,
    })
}

fn choose_schema<'a>(
    mut layers: impl Iterator<Item = &'a Layer>,
    sources: &Sources<'_>,
) -> Result<Schema> {
    let Some(layer) = layers.find(|layer| Schema::of(&layer.settings) == Schema::V3) else {
        return Ok(Schema::V2);
    };
    let path = match layer.path.as_str() {
        paths::CONTAINERD_OWNER_CONFIG if sources.config_is_owners => paths::CONTAINERD_CONFIG,
        path => path,
    };
    match sources.version {
        Some(version) if version.0 < 2 => Err(Problem::new(
            format!("cannot apply the containerd settings in {path}"),
            format!("they use io.containerd.cri.v1 keys, which containerd {version} does not know"),
            format!("Move them under [plugins.\"{CRI}\"], or use containerd 2."),
        )),
        _ => Ok(Schema::V3),
    }
}

/// The default for `registry.config_path`. CRI does not load if that is set beside mirrors or TLS
/// settings in the file itself, so the inherited side of such a clash is removed.
fn hosts_directories(
    inherited: &mut Inherited,
    explicit: &Table,
    schema: Schema,
    version: Option<Version>,
) -> &'static str {
    let key = schema.registry("config_path");
    let has_explicit_path = stated(explicit, &key).is_some();
    if has_explicit_path {
        inherited.remove(&schema.registry("mirrors"));
    }
    // containerd 2 ignores these silently. Removing them has them listed.
    let reads_tls = version.is_none_or(|version| version.0 < 2);
    if has_explicit_path || !reads_tls {
        for host in hosts_with_tls(&inherited.settings, schema) {
            inherited.remove(&[schema.registry("configs"), vec![&host, "tls"]].concat());
        }
    }
    let has_inline_hosts = |settings: &Table| {
        !entries(settings, &schema.registry("mirrors")).is_empty()
            || (reads_tls && !hosts_with_tls(settings, schema).is_empty())
    };
    if has_inline_hosts(explicit) || has_inline_hosts(&inherited.settings) {
        inherited.remove(&key);
        return "";
    }
    if stated(&inherited.settings, &key).is_none() {
        inherited.remove(&key);
    }
    // containerd 2.1 then pulls by its transfer service, which reads a list as one directory.
    let discard = schema.unpacking("discard_unpacked_layers");
    let discards = get(explicit, &discard).or(get(&inherited.settings, &discard));
    if discards == Some(&false.into()) { HOSTS_DIRECTORY } else { HOSTS_DIRECTORIES }
}

fn hosts_with_tls(settings: &Table, schema: Schema) -> Vec<String> {
    let hosts = entries(settings, &schema.registry("configs")).into_iter();
    hosts.filter(|(_, host)| host.get("tls").is_some()).map(|(name, _)| name.clone()).collect()
}

fn mentions_credentials(text: &str) -> bool {
    let text = text.to_lowercase();
    ["password", "auth", "token", "header", "@"].iter().any(|sign| text.contains(sign))
}

fn header(overrides: &[Override]) -> String {
    let mut header = format!(
        "{}# Put your own settings in spec.containerd.config or {}/*.toml.\n",
        HEADER,
        paths::CONTAINERD_FRAGMENTS,
    );
    for Override { file, key } in overrides {
        header += &format!("# Overrides {} of {}.\n", key.escape_debug(), file.escape_debug());
    }
    header
}

fn base(Sources { runtime, pause_image, .. }: &Sources<'_>) -> Table {
    let pause_image = *pause_image;
    let root = runtime.root.as_deref().unwrap_or(paths::CONTAINERD_ROOT);
    let state = runtime.state.as_deref().unwrap_or("/run/containerd");
    let socket = paths::CONTAINERD_SOCKET;
    let cni_bin = paths::CNI_BIN_DIR;
    let cni_config = paths::CNI_CONFIG_DIR;
    let mut base = toml::toml! {
        root = root
        state = state

        [grpc]
        address = socket

        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = pause_image
        cni = { bin_dir = cni_bin, conf_dir = cni_config }

        [plugins."io.containerd.grpc.v1.cri".containerd]
        default_runtime_name = "runc"
        discard_unpacked_layers = true

        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        options = { SystemdCgroup = true }
    };
    if let Some(snapshotter) = &runtime.snapshotter {
        put(&mut base, &Schema::V2.unpacking("snapshotter"), snapshotter.as_str().into());
    }
    base
}

/// A layer that switches CDI on, and adds the runtime handler `nvidia`.
fn for_nvidia() -> Table {
    toml::toml! {
        [plugins."io.containerd.grpc.v1.cri"]
        enable_cdi = true

        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
        runtime_type = "io.containerd.runc.v2"
        options = { BinaryName = "/usr/bin/nvidia-container-runtime", SystemdCgroup = true }
    }
}
