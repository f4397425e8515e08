//! Settings that were written for containerd and not for nodegraft. They are carried over, apart
//! from the keys that a node depends on.

use toml::{Table, Value};

use super::fragments::{self, Fragment};
use super::schema::{self, CRI, GRPC_SERVER, IMAGES, Key, PLUGIN_LISTS, RUNC_V2, RUNTIME, Schema};
use super::table::{get, is_empty, merge, put, stated, take, text};
use crate::{Result, Version, paths};

/// containerd 2 has neither of these shims, and neither knows `SystemdCgroup`.
const OLD_SHIMS: [&str; 2] = ["io.containerd.runtime.v1.linux", "io.containerd.runc.v1"];

/// One inherited file.
pub struct Layer {
    pub path: String,
    pub settings: Table,
}

impl Layer {
    pub fn parse((path, text): &Fragment) -> Result<Self> {
        let mut settings = fragments::parse(path, text)?;
        settings.remove("imports");
        schema::modernize(&mut settings);
        let plugins = settings.remove("plugins");
        drop_zeros(&mut settings);
        settings.extend(plugins.map(|plugins| ("plugins".to_owned(), plugins)));
        Ok(Self { path: path.clone(), settings })
    }
}

/// Outside `plugins`, containerd takes a zero value for one that is not set.
fn drop_zeros(table: &mut Table) {
    table.retain(|_, value| {
        if let Value::Table(inner) = value {
            drop_zeros(inner);
        }
        !is_empty(value) && !matches!(value, Value::Integer(0) | Value::Boolean(false))
    });
}

/// The root directory, state directory and snapshotter that these files give `version`.
pub fn storage(layers: Vec<Layer>, version: Option<Version>) -> [Option<String>; 3] {
    let mut in_force = Table::new();
    for Layer { mut settings, .. } in layers {
        // In containerd 1 an import replaces a plugin's whole section.
        let has_cri = get(&settings, &["plugins", CRI]).is_some();
        if has_cri && version.is_some_and(|version| version.0 < 2) {
            take(&mut in_force, &["plugins"]);
        }
        Schema::V3.convert(&mut settings);
        merge(&mut in_force, settings);
    }
    storage_keys(Schema::V3).map(|key| text(&in_force, &key).map(str::to_owned))
}

pub fn storage_keys(schema: Schema) -> [Key<'static>; 3] {
    [vec!["root"], vec!["state"], schema.unpacking("snapshotter")]
}

/// An inherited value that is not in force.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Override {
    pub file: String,
    /// Without the name of its plugin. The value is left out, since it may be secret.
    pub key: String,
}

/// The inherited files as one table.
pub struct Inherited {
    pub settings: Table,
    schema: Schema,
    layers: Vec<Layer>,
    removed: Vec<(Vec<String>, Value)>,
}

impl Inherited {
    pub fn merge(mut layers: Vec<Layer>, schema: Schema) -> Self {
        let mut settings = Table::new();
        for layer in &mut layers {
            schema.convert(&mut layer.settings);
            let mut next = layer.settings.clone();
            for list in PLUGIN_LISTS {
                if let (Some(Value::Array(all)), Some(Value::Array(more))) =
                    (settings.get_mut(list), next.get(list))
                {
                    let new: Vec<_> = more.iter().filter(|name| !all.contains(name)).collect();
                    all.extend(new.into_iter().cloned());
                    next.remove(list);
                }
            }
            merge(&mut settings, next);
        }
        // NVIDIA's toolkit copies these into its drop-in, where they would hide the owner's edits.
        for layer in layers.iter().filter(|layer| !fragments::is_drop_in(&layer.path)) {
            for key in ["mirrors", "configs", "auths", "headers"].map(|key| schema.registry(key)) {
                if let Some(value) = stated(&layer.settings, &key) {
                    put(&mut settings, &key, value.clone());
                }
            }
        }
        Self { settings, schema, layers, removed: Vec::new() }
    }

    pub fn remove(&mut self, key: &[&str]) {
        if let Some(value) = take(&mut self.settings, key).filter(|value| !is_empty(value)) {
            self.removed.push((key.iter().map(ToString::to_string).collect(), value));
        }
    }

    /// `explicit` has the settings that were written for nodegraft.
    pub fn remove_node_keys(&mut self, explicit: &Table) {
        let schema = self.schema;
        let node_keys = [
            vec!["grpc", "address"],
            vec!["plugins", GRPC_SERVER, "address"],
            schema.pause_image(),
            schema.runtime(&["cni", "bin_dir"]),
            schema.runtime(&["cni", "bin_dirs"]),
            schema.runtime(&["cni", "conf_dir"]),
            schema.handler("runc", &["runtime_type"]),
            schema.systemd_cgroup("runc"),
        ];
        // The values that were in force at the join are pinned, and part of our own settings.
        for key in node_keys.into_iter().chain(storage_keys(schema)) {
            self.remove(&key);
        }
        for handler in self.runc_handlers() {
            self.remove(&schema.systemd_cgroup(&handler));
        }
        // With either of these, CRI loads only for the shim of version 1.
        for key in
            [schema.runtime(&["systemd_cgroup"]), schema.runtime(&["containerd", "no_pivot"])]
        {
            if get(&self.settings, &key) == Some(&true.into()) {
                self.remove(&key);
            }
        }
        self.enable_cri();
        self.remove_unusable_default(explicit);
    }

    /// The handlers that run on runc's shim, whose cgroup driver must be kubelet's.
    pub fn runc_handlers(&self) -> Vec<String> {
        let mut handlers = self.schema.handlers(&self.settings);
        handlers.retain(|name| {
            text(&self.settings, &self.schema.handler(name, &["runtime_type"])) == Some(RUNC_V2)
        });
        handlers
    }

    fn enable_cri(&mut self) {
        let key = ["disabled_plugins"];
        let Some(Value::Array(mut disabled)) = get(&self.settings, &key).cloned() else { return };
        let count = disabled.len();
        disabled.retain(|name| !matches!(name.as_str(), Some(CRI | IMAGES | RUNTIME)));
        if disabled.len() < count {
            self.remove(&key);
        }
        if !disabled.is_empty() {
            put(&mut self.settings, &key, disabled.into());
        }
    }

    /// No pod would start with a default handler that is missing or has an old shim.
    fn remove_unusable_default(&mut self, explicit: &Table) {
        let key = self.schema.runtime(&["containerd", "default_runtime_name"]);
        let name = text(&self.settings, &key).unwrap_or_default();
        let type_key = self.schema.handler(name, &["runtime_type"]);
        let shim = text(explicit, &type_key).or(text(&self.settings, &type_key));
        if shim.is_none_or(|shim| OLD_SHIMS.contains(&shim)) {
            self.remove(&key);
        }
    }

    /// The removed values that the final settings do not repeat.
    pub fn overrides(&self, in_force: &Table) -> Vec<Override> {
        let mut overrides = Vec::new();
        for (key, value) in &self.removed {
            let key: Key<'_> = key.iter().map(String::as_str).collect();
            if self.holds(in_force, &key, value) {
                continue;
            }
            let source = self.layers.iter().rfind(|layer| stated(&layer.settings, &key).is_some());
            let shown = if key[0] == "plugins" { &key[2..] } else { &key[..] };
            overrides.extend(
                source.map(|layer| Override { file: layer.path.clone(), key: shown.join(".") }),
            );
        }
        overrides
    }

    /// Whether `value` is in force, also as containerd's default or under another key.
    fn holds(&self, in_force: &Table, key: &[&str], value: &Value) -> bool {
        let implied = || match key {
            [.., "snapshotter"] => Some("overlayfs".into()),
            [.., GRPC_SERVER, "address"] => Some(paths::CONTAINERD_SOCKET.into()),
            [.., "bin_dirs"] => {
                let directory = get(in_force, &self.schema.runtime(&["cni", "bin_dir"]))?;
                Some(vec![directory.clone()].into())
            }
            _ => None,
        };
        get(in_force, key).cloned().or_else(implied).as_ref() == Some(value)
    }
}
