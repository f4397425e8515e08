//! AWS host names, which differ by partition.

/// Region prefix, partition and DNS suffix. The first match wins.
const PARTITIONS: [(&str, &str, &str); 8] = [
    ("cn-", "aws-cn", "amazonaws.com.cn"),
    ("us-gov-", "aws-us-gov", "amazonaws.com"),
    ("us-iso-", "aws-iso", "c2s.ic.gov"),
    ("us-isob-", "aws-iso-b", "sc2s.sgov.gov"),
    ("eu-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
    ("us-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
    ("us-isof-", "aws-iso-f", "csp.hci.ic.gov"),
    ("eusc-", "aws-eusc", "amazonaws.eu"),
];

fn partition(region: &str) -> (&'static str, &'static str) {
    PARTITIONS
        .iter()
        .find(|(prefix, ..)| region.starts_with(prefix))
        .map_or(("aws", "amazonaws.com"), |&(_, name, suffix)| (name, suffix))
}

pub fn name(region: &str) -> &'static str {
    partition(region).0
}

pub fn dns_suffix(region: &str) -> &'static str {
    partition(region).1
}

/// A region becomes part of host names, so it is held to the shape that all regions have.
pub fn is_region(text: &str) -> bool {
    let word = |w: &str| !w.is_empty() && w.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9'));
    text.len() <= 40
        && text.split('-').count() >= 3
        && text.split('-').all(word)
        && text.ends_with(|c: char| c.is_ascii_digit())
}

pub fn service_host(service: &str, region: &str) -> String {
    format!("{service}.{region}.{}", dns_suffix(region))
}

pub fn manifest_url(region: &str) -> &'static str {
    match partition(region).0 {
        "aws-cn" => "https://eks-hybrid-assets.awsstatic.cn/manifest.yaml",
        _ => "https://hybrid-assets.eks.amazonaws.com/manifest.yaml",
    }
}

pub(crate) fn has_fips_registry(region: &str) -> bool {
    matches!(
        region,
        "us-east-1" | "us-east-2" | "us-west-1" | "us-west-2" | "us-gov-east-1" | "us-gov-west-1"
    )
}

/// The account and region that serve EKS's images to a region that the manifest does not list.
pub(crate) fn fallback_registry(region: &str) -> (&'static str, &str) {
    let own = match region {
        "cn-north-1" => Some("918309763551"),
        "us-gov-east-1" => Some("151742754352"),
        "us-iso-west-1" => Some("608367168043"),
        "eu-isoe-west-1" => Some("249663109785"),
        _ => None,
    };
    own.map(|account| (account, region)).unwrap_or(match partition(region).0 {
        "aws-cn" => ("961992271922", "cn-northwest-1"),
        "aws-us-gov" => ("013241004608", "us-gov-west-1"),
        "aws-iso" => ("725322719131", "us-iso-east-1"),
        "aws-iso-b" => ("187977181151", "us-isob-east-1"),
        "aws-iso-f" => ("676585237158", "us-isof-south-1"),
        _ => ("602401143452", "us-west-2"),
    })
}

/// The host of a private ECR registry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EcrRegistry {
    pub host: String,
    pub region: String,
}

impl EcrRegistry {
    /// Recognises the registry of an image. Only AWS's own names match, so that a look-alike never
    /// receives an ECR password.
    pub fn of_image(image: &str) -> Option<Self> {
        let host = image.trim_start_matches("https://").split('/').next()?;
        let (account, rest) = host.split_once('.')?;
        if account.len() != 12 || !account.bytes().all(|b| b.is_ascii_digit()) {
            return None;
        }
        let after = |prefixes: [&str; 2]| {
            prefixes.iter().find_map(|prefix| rest.strip_prefix(prefix))?.split_once('.')
        };
        let classic = after(["dkr.ecr.", "dkr.ecr-fips."])
            .filter(|(region, suffix)| *suffix == dns_suffix(region));
        let dual_stack = after(["dkr-ecr.", "dkr-ecr-fips."])
            .filter(|(_, suffix)| ["on.aws", "on.amazonwebservices.com.cn"].contains(suffix));
        let (region, _) = classic.or(dual_stack).filter(|(region, _)| is_region(region))?;
        Some(Self { host: host.to_owned(), region: region.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_ecr_names_are_registries() {
        for (image, region) in [
            ("602401143452.dkr.ecr.us-west-2.amazonaws.com/eks/pause:3.5", Some("us-west-2")),
            ("111122223333.dkr.ecr-fips.us-gov-west-1.amazonaws.com/a", Some("us-gov-west-1")),
            ("111122223333.dkr.ecr.cn-north-1.amazonaws.com.cn/a", Some("cn-north-1")),
            ("111122223333.dkr-ecr.eu-west-1.on.aws/a", Some("eu-west-1")),
            ("111122223333.dkr.ecr.us-west-2.amazonaws.com.example.org/a", None),
            ("example.org/111122223333.dkr.ecr.us-west-2.amazonaws.com", None),
            ("busybox", None),
        ] {
            assert_eq!(
                EcrRegistry::of_image(image).map(|r| r.region).as_deref(),
                region,
                "{image}"
            );
        }
    }

    #[test]
    fn an_unlisted_region_stays_in_its_partition() {
        assert_eq!(fallback_registry("cn-south-9"), ("961992271922", "cn-northwest-1"));
        assert_eq!(fallback_registry("us-gov-east-1"), ("151742754352", "us-gov-east-1"));
        assert_eq!(fallback_registry("xx-new-1"), ("602401143452", "us-west-2"));
    }
}
