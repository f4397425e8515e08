//! Who else, besides Kubernetes, runs on the machine's containerd and runc.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use model::{paths, self_test};

use super::cri::KUBERNETES_NAMESPACE;
use crate::process::{self, Command};

/// Binaries that look for containerd or runc on the `PATH`, each with its product's name.
const ENGINES: [(&str, &str); 3] =
    [("dockerd", "Docker"), ("buildkitd", "BuildKit"), ("crio", "CRI-O")];

fn is_anothers(namespace: &str) -> bool {
    ![KUBERNETES_NAMESPACE, self_test::CONTAINERD_NAMESPACE].contains(&namespace)
}

/// `None` if containerd does not answer.
async fn namespaces() -> Option<Vec<String>> {
    if !Path::new(paths::CONTAINERD_SOCKET).exists() {
        return None;
    }
    let list = ["--address", paths::CONTAINERD_SOCKET, "namespaces", "list", "--quiet"];
    Some(Command::new("ctr", list).answer().await?.lines().map(str::to_owned).collect())
}

/// Whether Docker is installed, or something other than Kubernetes keeps things in containerd.
/// `None` if containerd does not say.
pub async fn has_other_users() -> Option<bool> {
    if process::find("dockerd").is_some() {
        return Some(true);
    }
    Some(namespaces().await?.iter().any(|name| is_anothers(name)))
}

/// Names them for a message. `root` is containerd's data directory, which tells who has run
/// containers while containerd is stopped or listens elsewhere.
pub async fn other_users(root: &str) -> Vec<String> {
    let has_containerd = process::find("containerd").is_some();
    if !has_containerd && process::find("runc").is_none() {
        return Vec::new();
    }
    let engines = ENGINES.iter().filter(|(binary, _)| process::find(binary).is_some());
    let mut users: Vec<String> = engines.map(|(_, name)| (*name).to_owned()).collect();
    if has_containerd {
        let namespaces = namespaces().await.unwrap_or_else(|| namespaces_with_tasks(root));
        let others: BTreeSet<_> = namespaces.iter().filter(|name| is_anothers(name)).collect();
        users.extend(others.iter().map(|name| format!("containerd's namespace {name:?}")));
    }
    users
}

fn namespaces_with_tasks(root: &str) -> Vec<String> {
    let tasks = fs::read_dir(Path::new(root).join("io.containerd.runtime.v2.task"));
    let entries = tasks.into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}
