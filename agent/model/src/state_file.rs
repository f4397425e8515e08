//! The files that a service cannot start with once a crash has torn them, and makes anew if they are gone.

use std::path::PathBuf;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RebuildableState {
    /// These go together, since the service refuses one without the other.
    pub files: Vec<(PathBuf, Format)>,
    /// What running pods have been granted is recorded nowhere else.
    pub matters_to_running_pods: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    /// PEM, with a certificate.
    Certificate,
    /// PEM that ends with a private key.
    Key,
}

impl Format {
    /// A crash leaves a file empty, cut short, or with runs of zeros.
    fn is_whole(self, content: &[u8]) -> bool {
        let has_block = |label: &str| {
            let ends_it =
                |line: &str| line.starts_with("-----END") && line.trim_end().ends_with(label);
            !content.contains(&0) && String::from_utf8_lossy(content).lines().any(ends_it)
        };
        match self {
            Self::Json => serde_json::from_slice::<serde::de::IgnoredAny>(content).is_ok(),
            Self::Certificate => has_block("CERTIFICATE-----"),
            Self::Key => has_block("PRIVATE KEY-----"),
        }
    }
}

impl RebuildableState {
    /// `contents` are those of the files, in order, with `None` for one that does not exist.
    pub fn is_torn(&self, contents: &[Option<Vec<u8>>]) -> bool {
        let mut files = self.files.iter().zip(contents);
        files
            .any(|((_, format), content)| content.as_ref().is_some_and(|all| !format.is_whole(all)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n";
    const KEY: &str = "-----BEGIN EC PRIVATE KEY-----\nAA==\n-----END EC PRIVATE KEY-----\n";

    fn is_torn(files: &[(Format, Option<&str>)]) -> bool {
        let state = RebuildableState {
            files: files.iter().map(|(format, _)| (PathBuf::new(), *format)).collect(),
            matters_to_running_pods: false,
        };
        state.is_torn(&Vec::from_iter(files.iter().map(|(_, text)| text.map(Vec::from))))
    }

    #[test]
    fn a_file_is_torn_wherever_it_is_cut_or_zeroed() {
        let both = format!("{CERTIFICATE}{KEY}");
        for (format, whole) in [(Format::Json, r#"{"a":{"b":1}}"#), (Format::Key, both.trim())] {
            assert!(!is_torn(&[(format, Some(whole))]));
            for length in 0..whole.len() {
                let zeroed = format!("{}\0{}", &whole[..length], &whole[length + 1..]);
                assert!(is_torn(&[(format, Some(&whole[..length]))]), "cut at {length}");
                assert!(is_torn(&[(format, Some(&zeroed))]), "zeroed at {length}");
            }
        }
    }

    #[test]
    fn one_torn_file_spoils_a_pair_and_a_missing_or_annotated_one_does_not() {
        let annotated = format!("{CERTIFICATE}# issued by hand\n");
        let pair = |certificate, key| [(Format::Certificate, certificate), (Format::Key, key)];
        assert!(is_torn(&pair(Some(CERTIFICATE), Some(""))));
        assert!(!is_torn(&pair(Some(annotated.as_str()), Some(KEY))));
        assert!(!is_torn(&pair(Some(CERTIFICATE), None)));
    }
}
