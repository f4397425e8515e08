//! How CRI starts a pod's sandbox, according to containerd's configuration file.

use toml::{Table, Value};

use super::schema::{self, RUNC_V2, Schema};
use super::table::{get, text};
use crate::paths;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SandboxSettings {
    pub root: String,
    pub state: String,
    /// `None` where containerd's own default holds.
    pub pause_image: Option<String>,
    pub snapshotter: String,
    /// Of the default handler, as are the next two.
    pub runtime_type: String,
    /// The shim's binary, or empty.
    pub runtime_path: String,
    pub runc: RuncOptions,
    pub restricts_oom_score: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuncOptions {
    pub binary: String,
    pub root: String,
    pub systemd_cgroup: bool,
    pub no_pivot_root: bool,
    pub no_new_keyring: bool,
}

impl SandboxSettings {
    /// containerd does not start with a file that is not TOML, so that reads like an empty one.
    pub fn parse(config: &str) -> Self {
        let schema = Schema::V3;
        let mut all: Table = config.parse().unwrap_or_default();
        schema::modernize(&mut all);
        schema.convert(&mut all);
        let text = |key: &[&str]| text(&all, key).map(str::to_owned);
        let is_on = |key: &[&str]| get(&all, key).and_then(Value::as_bool) == Some(true);

        let handler = text(&schema.runtime(&["containerd", "default_runtime_name"]));
        let handler = handler.as_deref().unwrap_or("runc");
        let option = |name| schema.handler(handler, &["options", name]);
        Self {
            root: text(&["root"]).unwrap_or(paths::CONTAINERD_ROOT.into()),
            state: text(&["state"]).unwrap_or("/run/containerd".into()),
            pause_image: text(&schema.pause_image()),
            snapshotter: text(&schema.handler(handler, &["snapshotter"]))
                .or(text(&schema.unpacking("snapshotter")))
                .unwrap_or("overlayfs".into()),
            runtime_type: text(&schema.handler(handler, &["runtime_type"]))
                .unwrap_or(RUNC_V2.into()),
            runtime_path: text(&schema.handler(handler, &["runtime_path"])).unwrap_or_default(),
            runc: RuncOptions {
                binary: text(&option("BinaryName")).unwrap_or_default(),
                root: text(&option("Root")).unwrap_or_default(),
                systemd_cgroup: is_on(&option("SystemdCgroup")),
                no_pivot_root: is_on(&option("NoPivotRoot")),
                no_new_keyring: is_on(&option("NoNewKeyring")),
            },
            restricts_oom_score: is_on(&schema.runtime(&["restrict_oom_score_adj"])),
        }
    }

    /// Other shims, such as gVisor's and Kata's, have options of their own.
    pub fn uses_runc_shim(&self) -> bool {
        self.runtime_type == RUNC_V2
    }
}
