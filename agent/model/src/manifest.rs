//! AWS's manifest of hybrid node software.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::mirror::{Contents, EKS_BINARIES, SIGNING_HELPER};
use crate::os::Arch;
use crate::release::{Download, Release};
use crate::{Problem, Result, Version, VersionRequest};

/// Only the list of releases must be there. Any other key may be missing or null, so that a flaw in
/// one release does not keep the others from being installed.
#[derive(Debug, Deserialize)]
pub struct Manifest {
    #[serde(deserialize_with = "entries")]
    supported_eks_releases: Vec<Line>,
    #[serde(default, deserialize_with = "entries")]
    iam_roles_anywhere_releases: Vec<Helper>,
    region_config: Option<BTreeMap<String, Option<Region>>>,
}

#[derive(Debug, Deserialize)]
struct Line {
    major_minor_version: Option<String>,
    latest_patch_version: Option<String>,
    #[serde(default, deserialize_with = "entries")]
    patch_releases: Vec<Patch>,
}

#[derive(Debug, Deserialize)]
struct Patch {
    patch_version: Option<String>,
    release_date: Option<String>,
    #[serde(default, deserialize_with = "entries")]
    artifacts: Vec<Artifact>,
}

#[derive(Debug, Default, Deserialize)]
struct Helper {
    version: Option<String>,
    #[serde(default, deserialize_with = "entries")]
    artifacts: Vec<Artifact>,
}

#[derive(Debug, Deserialize)]
struct Artifact {
    name: Option<String>,
    arch: Option<String>,
    os: Option<String>,
    uri: Option<String>,
    checksum_uri: Option<String>,
    gzip_uri: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Region {
    ecr_account_id: Option<String>,
}

fn entries<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    let list = Option::<Vec<Option<T>>>::deserialize(list)?;
    Ok(list.into_iter().flatten().flatten().collect())
}

fn number(text: Option<&String>) -> Option<u32> {
    text?.parse().ok()
}

/// What is asked of the manifest.
#[derive(Clone, Copy)]
struct Query {
    request: VersionRequest,
    arch: Arch,
}

impl Query {
    fn refused(self, cause: String) -> Problem {
        Problem::new(
            format!("cannot install Kubernetes {} for {}", self.request, self.arch),
            cause,
            "Use a version that AWS publishes for hybrid nodes.",
        )
    }

    fn download(self, among: &[Artifact], name: &str) -> Result<Download> {
        let wanted = [name, self.arch.as_str(), "linux"].map(Some);
        let fits = |a: &&Artifact| [&a.name, &a.arch, &a.os].map(Option::as_deref) == wanted;
        let stated = |url: &Option<String>| url.clone().filter(|url| !url.is_empty());
        let download = among.iter().filter(fits).find_map(|artifact| {
            Some(Download {
                name: name.to_owned(),
                url: stated(&artifact.uri)?,
                gzip_url: stated(&artifact.gzip_uri),
                checksum_url: stated(&artifact.checksum_uri)?,
            })
        });
        download.ok_or_else(|| self.refused(format!("the manifest has no {name} with a checksum")))
    }
}

impl Manifest {
    pub fn parse(text: &[u8], url: &str) -> Result<Self> {
        serde_yaml::from_str(&crate::text::decode(text)).map_err(|error| {
            Problem::new(
                format!("cannot read the software manifest {url}"),
                error.to_string().chars().take(200).collect::<String>(),
                "Check that no proxy or captive portal answers instead of the server, then try again.",
            )
        })
    }

    fn patch(&self, query: Query) -> Result<(Version, &Patch)> {
        let minor = query.request.minor();
        let all = self.supported_eks_releases.iter();
        let is_asked_for = |line: &&Line| line.major_minor_version == Some(minor.to_string());
        let lines: Vec<_> = all.clone().filter(is_asked_for).collect();
        if lines.is_empty() {
            let known: Vec<_> = all.filter_map(|line| line.major_minor_version.clone()).collect();
            return Err(query.refused(format!("the manifest lists only {}", known.join(", "))));
        }
        let builds = lines.iter().flat_map(|line| &line.patch_releases);
        let builds =
            builds.filter_map(|patch| Some((number(patch.patch_version.as_ref())?, patch)));
        let wanted = match query.request {
            VersionRequest::Latest(_) => {
                let stated =
                    lines.iter().filter_map(|line| number(line.latest_patch_version.as_ref()));
                stated.max().or(builds.clone().map(|(number, _)| number).max())
            }
            VersionRequest::Exact(version) => Some(version.2),
        };
        let fitting = builds.clone().filter(|(number, _)| Some(*number) == wanted);
        let (number, patch) =
            fitting.max_by_key(|(_, patch)| &patch.release_date).ok_or_else(|| {
                let known: Vec<_> = builds.map(|(number, _)| format!("{minor}.{number}")).collect();
                query.refused(format!("of {minor} the manifest lists only {}", known.join(", ")))
            })?;
        Ok((Version(minor.0, minor.1, number), patch))
    }

    fn registries(&self) -> BTreeMap<String, String> {
        let regions = self.region_config.iter().flatten();
        regions
            .filter_map(|(name, region)| {
                Some((name.clone(), region.as_ref()?.ecr_account_id.clone()?))
            })
            .collect()
    }

    pub fn release(&self, request: VersionRequest, arch: Arch) -> Result<Release> {
        let query = Query { request, arch };
        let (version, patch) = self.patch(query)?;
        let download = |name| query.download(&patch.artifacts, name);
        Ok(Release {
            version,
            kubelet: download("kubelet")?,
            kubectl: download("kubectl")?,
            cni_plugins: download("cni-plugins")?,
            pause: None,
            registries: self.registries(),
        })
    }

    /// All that a node in `region` takes from it, with nodegraft or with nodeadm.
    pub fn contents(&self, request: VersionRequest, arch: Arch, region: &str) -> Result<Contents> {
        let query = Query { request, arch };
        let (version, patch) = self.patch(query)?;
        let helpers = self.iam_roles_anywhere_releases.iter();
        let none = Helper::default();
        let helper = helpers
            .max_by_key(|helper| helper.version.as_deref().and_then(Version::find))
            .unwrap_or(&none);
        let binaries = EKS_BINARIES.iter().map(|name| query.download(&patch.artifacts, name));
        Ok(Contents {
            version,
            arch,
            release_date: patch.release_date.clone().unwrap_or_default(),
            binaries: binaries.collect::<Result<_>>()?,
            helper: query.download(&helper.artifacts, SIGNING_HELPER)?,
            helper_version: helper.version.clone().unwrap_or_default(),
            region: region.into(),
            registry: self.registries().remove(region).ok_or_else(|| {
                let cause = format!("the manifest does not list {region}");
                Problem::new(
                    "cannot copy the release",
                    cause,
                    "Give the cluster's region as --region.",
                )
            })?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLAWED: &str = "
supported_eks_releases:
  - {major_minor_version: '1.30', patch_releases: null}
  - {patch_releases: [{artifacts: [{name: kubelet}, null]}, {patch_version: null, artifacts: null}]}
  - major_minor_version: '1.34'
    latest_patch_version: '1'
    patch_releases:
      - patch_version: '1'
        artifacts: &whole
          - {name: kubelet, arch: amd64, os: linux, uri: null, checksum_uri: sum}
          - {name: kubelet, arch: amd64, os: linux, uri: there, checksum_uri: sum, gzip_uri: null}
          - {name: kubectl, arch: amd64, os: linux, uri: there, checksum_uri: sum}
          - {name: cni-plugins, arch: amd64, os: linux, uri: there, checksum_uri: sum}
  - {major_minor_version: '1.34', latest_patch_version: 3, patch_releases: [{patch_version: 3, artifacts: *whole}]}
  - {major_minor_version: '1.35', patch_releases: [{patch_version: 2, artifacts: *whole}]}
iam_roles_anywhere_releases: null
region_config: {us-west-2: null}
";

    #[test]
    fn flaws_elsewhere_do_no_harm_and_every_entry_of_a_minor_version_counts() {
        let manifest = Manifest::parse(FLAWED.as_bytes(), "manifest").unwrap();
        let release = |request: &str| manifest.release(request.parse().unwrap(), Arch::Amd64);
        for (request, version) in [("1.34", (34, 3)), ("1.34.1", (34, 1)), ("1.35", (35, 2))] {
            let release = release(request).unwrap();
            assert_eq!(release.version, Version(1, version.0, version.1));
            assert_eq!(release.kubelet.url, "there");
        }
        assert!(release("1.30").is_err());
        assert!(Manifest::parse(b"login: required", "manifest").is_err());
    }
}
