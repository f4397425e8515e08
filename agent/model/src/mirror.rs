//! A copy of one release in a bucket: what goes in, where, and the manifest that lists it. The
//! layout is nodeadm's.

use serde_json::{Value, json};

use crate::os::Arch;
use crate::release::Download;
use crate::{Version, partition};

pub(crate) const EKS_BINARIES: [&str; 5] =
    ["kubelet", "kubectl", "cni-plugins", "ecr-credential-provider", "aws-iam-authenticator"];
pub(crate) const SIGNING_HELPER: &str = "aws_signing_helper";
pub const SSM_INSTALLER: &str = "ssm/ssm-setup-cli";

pub struct Contents {
    pub version: Version,
    pub(crate) arch: Arch,
    pub(crate) release_date: String,
    pub(crate) binaries: Vec<Download>,
    pub(crate) helper: Download,
    pub(crate) helper_version: String,
    pub(crate) region: String,
    /// The account that serves EKS's images there.
    pub(crate) registry: String,
}

fn mirror_path(download: &Download) -> String {
    format!("{}/{}", if download.name == SIGNING_HELPER { "iam-ra" } else { "eks" }, download.name)
}

impl Contents {
    /// Each with its path in the mirror.
    pub fn files(&self) -> impl Iterator<Item = (String, &Download)> {
        self.binaries.iter().chain([&self.helper]).map(|download| (mirror_path(download), download))
    }

    pub fn ssm_installer_url(&self) -> String {
        let Self { region, arch, .. } = self;
        let host = partition::service_host("s3", region);
        format!("https://amazon-ssm-{region}.{host}/latest/linux_{arch}/ssm-setup-cli")
    }

    /// `base` is the URL that the paths are relative to.
    pub fn manifest(&self, base: &str, has_ssm: bool) -> String {
        let artifact = |path: &str| {
            json!({
                "name": path.rsplit('/').next(),
                "arch": self.arch.as_str(),
                "os": "linux",
                "uri": format!("{base}/{path}"),
            })
        };
        let with_checksum = |path: &str, extension: &str| {
            let mut entry = artifact(path);
            entry["checksum_uri"] = format!("{base}/{path}.{extension}").into();
            entry
        };
        let checked = |download: &Download| with_checksum(&mirror_path(download), "sha256");
        let installer =
            [with_checksum(SSM_INSTALLER, "sig"), artifact(&format!("{SSM_INSTALLER}.sig"))];
        let ssm = if has_ssm {
            json!([{"version": "latest", "artifacts": installer}])
        } else {
            json!([])
        };
        let patch = self.version.2.to_string();
        let manifest = json!({
            "supported_eks_releases": [{
                "major_minor_version": self.version.minor().to_string(),
                "latest_patch_version": patch,
                "patch_releases": [{
                    "version": self.version,
                    "patch_version": patch,
                    "release_date": self.release_date,
                    "artifacts": self.binaries.iter().map(checked).collect::<Value>(),
                }],
            }],
            "iam_roles_anywhere_releases": [
                {"version": self.helper_version, "artifacts": [checked(&self.helper)]},
            ],
            "ssm_releases": ssm,
            "region_config": {&self.region: {
                "ecr_account_id": self.registry,
                "partition": partition::name(&self.region),
                "dns_suffix": partition::dns_suffix(&self.region),
                "cred_providers": {"ssm": true, "iam-ra": true},
            }},
        });
        // JSON is YAML, and no reader can take its strings for numbers or dates.
        crate::render::json(&manifest)
    }
}
