//! The hubs' instance type, image and binary.

use std::collections::BTreeMap;

use model::os::Arch;
use model::{Digest, Problem, Result};

use super::settings::{HubSettings, Image};
use super::wishes::Wishes;

/// Graviton's families have a `g` after the generation, as in `t4g` and `c7gn`.
pub fn architecture(instance_type: &str) -> Arch {
    let family = instance_type.split('.').next().unwrap_or_default();
    let traits = family.rsplit(|c: char| c.is_ascii_digit()).next().unwrap_or_default();
    if traits.starts_with('g') || family == "a1" { Arch::Arm64 } else { Arch::Amd64 }
}

/// `binaries` are those at hand and those in the bucket.
pub fn instance_type(
    wishes: &Wishes,
    saved: Option<&HubSettings>,
    binaries: &BTreeMap<String, Digest>,
) -> Result<String> {
    let has = |arch: Arch| binaries.contains_key(arch.as_str());
    let small = if has(Arch::Arm64) && !has(Arch::Amd64) { "t4g.small" } else { "t3.small" };
    let chosen = wishes.instance_type.as_ref().or(saved.map(|hubs| &hubs.instance_type));
    let chosen = chosen.map_or(small, String::as_str);
    let arch = architecture(chosen);
    if !has(arch) {
        return Err(Problem::new(
            format!("there is no nodegraft for hubs of the type {chosen}"),
            format!(
                "this one is not a static {arch} build for Linux, and the cluster has none stored"
            ),
            format!("Name one with --binary, or put it beside this one as nodegraft-linux-{arch}."),
        ));
    }
    Ok(chosen.into())
}

/// The image that is named or pinned, or `None` where the newest Amazon Linux is to be looked up.
pub fn image(
    wishes: &Wishes,
    saved: Option<&HubSettings>,
    instance_type: &str,
) -> Result<Option<Image>> {
    if let Some(id) = &wishes.ami {
        let pinned = saved.map(|hubs| hubs.image.clone()).filter(|image| image.id == *id);
        return Ok(Some(pinned.unwrap_or(Image { id: id.clone(), is_default: false })));
    }
    let Some(saved) = saved.filter(|_| !wishes.update_ami) else { return Ok(None) };
    if architecture(&saved.instance_type) == architecture(instance_type) {
        return Ok(Some(saved.image.clone()));
    }
    if saved.image.is_default {
        return Ok(None);
    }
    Err(Problem::new(
        format!("cannot run {} on a {instance_type}", saved.image.id),
        "that image is for the other architecture",
        "Name another with --ami, or take Amazon Linux with --update-ami.",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_family_tells_the_architecture() {
        for name in ["t4g.small", "c7gn.large", "a1.medium", "im4gn.large", "g5g.xlarge"] {
            assert_eq!(architecture(name), Arch::Arm64, "{name}");
        }
        for name in ["t3.small", "g4dn.xlarge", "m7i-flex.large", "c6a.large"] {
            assert_eq!(architecture(name), Arch::Amd64, "{name}");
        }
    }
}
