//! AWS's manifest of hybrid node software.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::mirror::{Contents, EKS_BINARIES, SIGNING_HELPER};
use crate::os::Arch;
use crate::release::{Download, Release};
use crate::{Problem, Result, Version, VersionRequest};

#[derive(Debug, Deserialize)]
pub struct Manifest {
    supported_eks_releases: Vec<Line>,
    iam_roles_anywhere_releases: Option<Vec<Helper>>,
    region_config: Option<BTreeMap<String, Region>>,
}

#[derive(Debug, Deserialize)]
struct Line {
    major_minor_version: String,
    latest_patch_version: String,
    patch_releases: Vec<Patch>,
}

#[derive(Debug, Deserialize)]
struct Patch {
    patch_version: String,
    #[serde(default)]
    release_date: String,
    artifacts: Vec<Artifact>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Helper {
    version: String,
    artifacts: Vec<Artifact>,
}

#[derive(Debug, Deserialize)]
struct Artifact {
    name: String,
    arch: String,
    os: String,
    uri: String,
    #[serde(default)]
    checksum_uri: String,
    gzip_uri: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Region {
    ecr_account_id: Option<String>,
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
        let fits =
            |a: &&Artifact| a.name == name && a.arch == self.arch.as_str() && a.os == "linux";
        let artifact = among.iter().find(fits).filter(|a| !a.checksum_uri.is_empty());
        let artifact = artifact
            .ok_or_else(|| self.refused(format!("the manifest has no {name} with a checksum")))?;
        Ok(Download {
            name: name.to_owned(),
            url: artifact.uri.clone(),
            gzip_url: artifact.gzip_uri.clone().filter(|url| !url.is_empty()),
            checksum_url: artifact.checksum_uri.clone(),
        })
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
        let lines = &self.supported_eks_releases;
        let line = lines.iter().find(|line| line.major_minor_version == minor.to_string());
        let line = line.ok_or_else(|| {
            let known: Vec<_> =
                lines.iter().map(|line| line.major_minor_version.as_str()).collect();
            query.refused(format!("the manifest lists only {}", known.join(", ")))
        })?;
        let number = match query.request {
            VersionRequest::Latest(_) => line.latest_patch_version.clone(),
            VersionRequest::Exact(version) => version.2.to_string(),
        };
        let builds = line.patch_releases.iter().filter(|patch| patch.patch_version == number);
        let newest = builds.max_by_key(|patch| &patch.release_date).zip(number.parse().ok());
        let (patch, number) = newest.ok_or_else(|| {
            let known: Vec<_> = line
                .patch_releases
                .iter()
                .map(|p| format!("{minor}.{}", p.patch_version))
                .collect();
            query.refused(format!("of {minor} the manifest lists only {}", known.join(", ")))
        })?;
        Ok((Version(minor.0, minor.1, number), patch))
    }

    fn registries(&self) -> BTreeMap<String, String> {
        let regions = self.region_config.iter().flatten();
        regions
            .filter_map(|(name, region)| Some((name.clone(), region.ecr_account_id.clone()?)))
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
        let helpers = self.iam_roles_anywhere_releases.iter().flatten();
        let none = Helper::default();
        let helper = helpers.max_by_key(|helper| Version::find(&helper.version)).unwrap_or(&none);
        let binaries = EKS_BINARIES.iter().map(|name| query.download(&patch.artifacts, name));
        Ok(Contents {
            version,
            arch,
            release_date: patch.release_date.clone(),
            binaries: binaries.collect::<Result<_>>()?,
            helper: query.download(&helper.artifacts, SIGNING_HELPER)?,
            helper_version: helper.version.clone(),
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
