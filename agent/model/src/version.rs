use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Problem;

/// A release line, such as Kubernetes 1.34.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Minor(pub u32, pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Reads the numbers out of a vendor's version, such as `v1.34.3-eks-113cf36` or
    /// `1:1.6.20~ds1-1`. A missing patch number counts as 0.
    pub fn find(text: &str) -> Option<Self> {
        text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
            let mut numbers = word.split('.').map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)))
        })
    }

    pub fn minor(self) -> Minor {
        Minor(self.0, self.1)
    }
}

/// What the user asks for: the newest patch of a line, or one patch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersionRequest {
    Latest(Minor),
    Exact(Version),
}

impl VersionRequest {
    pub fn minor(self) -> Minor {
        match self {
            Self::Latest(minor) => minor,
            Self::Exact(version) => version.minor(),
        }
    }

    pub fn accepts(self, version: Version) -> bool {
        match self {
            Self::Latest(minor) => minor == version.minor(),
            Self::Exact(exact) => exact == version,
        }
    }
}

impl FromStr for VersionRequest {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let digits = text.strip_prefix('v').unwrap_or(text);
        let numbers: Option<Vec<u32>> = digits.split('.').map(|n| n.parse().ok()).collect();
        match numbers.as_deref() {
            Some(&[major, minor]) => Ok(Self::Latest(Minor(major, minor))),
            Some(&[major, minor, patch]) => Ok(Self::Exact(Version(major, minor, patch))),
            _ => Err(Problem::new(
                format!("cannot read the Kubernetes version {text:?}"),
                "a version is two or three numbers with dots between them",
                "Write it like 1.34 for the newest patch, or like 1.34.3 for one patch.",
            )),
        }
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

impl fmt::Display for VersionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest(minor) => minor.fmt(f),
            Self::Exact(version) => version.fmt(f),
        }
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::find(&text).ok_or("not a version")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_version_in_vendor_text() {
        for (text, expected) in [
            ("Kubernetes v1.34.3-eks-113cf36", Some(Version(1, 34, 3))),
            ("1:1.6.20~ds1-1+deb12u1", Some(Version(1, 6, 20))),
            ("containerd github.com/containerd/containerd/v2 v2.1.4 75cb", Some(Version(2, 1, 4))),
            ("containerd containerd.io 1.7.27 05044ec", Some(Version(1, 7, 27))),
            ("1.34", Some(Version(1, 34, 0))),
            ("(none)", None),
        ] {
            assert_eq!(Version::find(text), expected, "{text}");
        }
    }

    #[test]
    fn a_request_has_two_or_three_numbers() {
        assert_eq!("1.30".parse(), Ok(VersionRequest::Latest(Minor(1, 30))));
        assert_eq!("v1.34.3".parse(), Ok(VersionRequest::Exact(Version(1, 34, 3))));
        for bad in ["1", "", "1.x", "1.2.3.4", "latest"] {
            assert!(bad.parse::<VersionRequest>().is_err(), "{bad}");
        }
    }
}
