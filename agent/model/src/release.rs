//! Kubernetes' own releases, and the release that a node is pinned to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::os::Arch;
use crate::{Version, partition};

/// A file to fetch, and where its publisher lists its SHA-256.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Download {
    pub name: String,
    pub url: String,
    /// The same bytes in gzip, preferred when there is one. The checksum is of the plain bytes.
    pub gzip_url: Option<String>,
    pub checksum_url: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub version: Version,
    pub kubelet: Download,
    pub kubectl: Download,
    pub cni_plugins: Download,
    /// The account that serves EKS's images in each region.
    pub registries: BTreeMap<String, String>,
    /// The pause image, where it is not EKS's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<String>,
}

pub const UPSTREAM_PAUSE: &str = "registry.k8s.io/pause:3.10";
const UPSTREAM: &str = "https://dl.k8s.io/release";
const UPSTREAM_CNI: &str = "v1.8.0";

/// It holds the newest patch of a line, like `v1.34.3`.
pub fn upstream_marker(line: crate::Minor) -> String {
    format!("{UPSTREAM}/stable-{line}.txt")
}

impl Release {
    /// As the Kubernetes and CNI projects publish it.
    pub fn upstream(version: Version, arch: Arch) -> Self {
        let download = |name: &str, url: String| Download {
            name: name.into(),
            gzip_url: None,
            checksum_url: format!("{url}.sha256"),
            url,
        };
        let binary =
            |name| download(name, format!("{UPSTREAM}/v{version}/bin/linux/{arch}/{name}"));
        let plugins = format!(
            "https://github.com/containernetworking/plugins/releases/download/{UPSTREAM_CNI}/cni-plugins-linux-{arch}-{UPSTREAM_CNI}.tgz"
        );
        Self {
            version,
            kubelet: binary("kubelet"),
            kubectl: binary("kubectl"),
            cni_plugins: download("cni-plugins", plugins),
            registries: BTreeMap::new(),
            pause: Some(UPSTREAM_PAUSE.into()),
        }
    }

    pub fn downloads(&self) -> [&Download; 3] {
        [&self.kubelet, &self.kubectl, &self.cni_plugins]
    }

    pub fn pause_image(&self, region: &str, fips: bool) -> String {
        if let Some(name) = &self.pause {
            return name.clone();
        }
        // A cluster that is not EKS has no region.
        if region.is_empty() {
            return UPSTREAM_PAUSE.into();
        }
        let (account, region) = match self.registries.get(region) {
            Some(account) => (account.as_str(), region),
            None => partition::fallback_registry(region),
        };
        let service =
            if fips && partition::has_fips_registry(region) { "dkr.ecr-fips" } else { "dkr.ecr" };
        format!("{account}.{}/eks/pause:3.5", partition::service_host(service, region))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fips_registry_is_used_only_where_there_is_one() {
        let release = Release {
            pause: None,
            registries: [("eu-west-1".into(), "602401143452".into())].into(),
            ..Release::upstream(Version(1, 34, 0), Arch::Amd64)
        };
        for (region, fips, host) in [
            ("us-west-2", true, ".dkr.ecr-fips.us-west-2."),
            ("us-gov-east-1", true, ".dkr.ecr-fips.us-gov-east-1."),
            ("eu-west-1", true, ".dkr.ecr.eu-west-1."),
            ("us-west-2", false, ".dkr.ecr.us-west-2."),
        ] {
            assert!(release.pause_image(region, fips).contains(host), "{region}");
        }
    }
}
