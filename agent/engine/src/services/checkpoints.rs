//! kubelet's checkpoints of the CPUs and the memory that it has given to pods.

use std::path::Path;

use artifacts::files;
use model::Result;
use model::config::Kubelet;

/// The file, and the flag and the key of its policy.
const CHECKPOINTS: [(&str, &str, &str); 2] = [
    ("cpu_manager_state", "cpu-manager-policy", "cpuManagerPolicy"),
    ("memory_manager_state", "memory-manager-policy", "memoryManagerPolicy"),
];

/// A policy changes only under a drain. One that neither side states may come from a drop-in of the
/// owner's, and its checkpoint stays.
pub fn remove_those_of_other_policies(
    root: &Path,
    new: &Kubelet,
    old: Option<&Kubelet>,
) -> Result<()> {
    for (file, flag, key) in CHECKPOINTS {
        let was_stated = old.is_some_and(|old| old.setting(flag, key).is_some());
        let Some(policy) = new.setting(flag, key).or(was_stated.then(|| "none".into())) else {
            continue;
        };
        let path = root.join(file);
        let checkpoint: serde_json::Value =
            serde_json::from_slice(&files::read(&path)?.unwrap_or_default()).unwrap_or_default();
        if checkpoint["policyName"].as_str().is_some_and(|name| !name.eq_ignore_ascii_case(&policy))
        {
            tracing::info!("removing {}, because {key} has changed", path.display());
            files::remove(&path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_goes_only_if_our_settings_have_changed_its_policy() {
        let stays = |saved: &str, new: Option<&str>, old: Option<&str>| {
            let root = tempfile::tempdir().unwrap();
            let path = root.path().join("cpu_manager_state");
            std::fs::write(&path, format!(r#"{{"policyName": "{saved}"}}"#)).unwrap();
            let [new, old] = [new, old].map(|policy| Kubelet {
                config: policy
                    .map(|name| ("cpuManagerPolicy".into(), name.into()))
                    .into_iter()
                    .collect(),
                ..Kubelet::default()
            });
            remove_those_of_other_policies(root.path(), &new, Some(&old)).unwrap();
            path.exists()
        };
        assert!(!stays("none", Some("static"), None));
        assert!(!stays("static", None, Some("static")));
        assert!(stays("static", Some("static"), Some("static")));
        assert!(stays("static", None, None));
    }
}
