//! Notices when kubelet gives a pod new content from a ConfigMap or a Secret.

use std::path::{Path, PathBuf};

const PLUGINS: [&str; 3] =
    ["kubernetes.io~configmap", "kubernetes.io~secret", "kubernetes.io~projected"];

/// Changes whenever the content of one of those volumes does: kubelet then points the link `..data`
/// at a new directory.
pub fn versions(kubelet_root: &Path, uid: &str) -> Vec<PathBuf> {
    let volumes = kubelet_root.join("pods").join(uid).join("volumes");
    let all = PLUGINS
        .iter()
        .flat_map(|plugin| std::fs::read_dir(volumes.join(plugin)))
        .flatten()
        .flatten();
    let mut versions =
        Vec::from_iter(all.filter_map(|volume| volume.path().join("..data").read_link().ok()));
    versions.sort();
    versions
}
