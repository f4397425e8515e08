//! The index of a bundle, which holds all that a join would download.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::os::{Arch, Os};
use crate::release::Release;
use crate::runtime::Provision;
use crate::{Digest, Problem, Result, VersionRequest};

/// Kubernetes' own, which unlike EKS's needs no credentials.
pub const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub format: u32,
    pub arch: String,
    /// It names the pause image.
    pub release: Release,
    pub containerd: Provision,
    /// By URL.
    pub downloads: BTreeMap<String, Digest>,
    /// An OCI archive.
    pub pause: Digest,
    /// The system that the packages are for.
    pub system: Option<String>,
    /// For each package, its file and those of all that it needs, by their names.
    pub packages: BTreeMap<String, BTreeMap<String, Digest>>,
}

impl Index {
    pub const FORMAT: u32 = 1;

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let value: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
        if let Some(format) =
            value["format"].as_u64().filter(|&format| format > Self::FORMAT.into())
        {
            return Err(format!("it has format {format}, which needs a newer nodegraft"));
        }
        let is_name = |name: &String| !name.contains('/') && !name.starts_with(['.', '-']);
        let index = serde_json::from_value::<Self>(value).ok();
        index
            .filter(|index| index.packages.values().flat_map(BTreeMap::keys).all(is_name))
            .ok_or_else(|| "its index is damaged".into())
    }

    pub fn digests(&self) -> impl Iterator<Item = &Digest> {
        let packages = self.packages.values().flat_map(BTreeMap::values);
        self.downloads.values().chain([&self.pause]).chain(packages)
    }

    pub fn check_arch(&self, arch: Arch) -> Result<(), String> {
        if self.arch != arch.as_str() {
            return Err(format!("it is for {}, and this machine is {arch}", self.arch));
        }
        Ok(())
    }

    pub fn release(&self, request: VersionRequest) -> Result<Release> {
        if request.accepts(self.release.version) {
            return Ok(self.release.clone());
        }
        Err(Problem::new(
            format!("cannot install Kubernetes {request}"),
            format!("the bundle holds {}", self.release.version),
            format!(
                "Make another with `nodegraft bundle {request}`, and replace this one with it."
            ),
        ))
    }

    pub fn files_of(&self, package: &str, os: &Os) -> Option<&BTreeMap<String, Digest>> {
        if self.system == Some(os.system()) { self.packages.get(package) } else { None }
    }
}
