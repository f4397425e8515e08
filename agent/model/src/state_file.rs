//! The files that a service cannot start with once a crash has torn them, and makes anew if they are gone.

use std::path::PathBuf;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RebuildableState {
    /// If one of them is torn, all of the state is.
    pub files: Vec<(PathBuf, Format)>,
    /// These files or directories go together, since the service refuses one without the other.
    pub set_aside: Vec<PathBuf>,
    pub needed_by: NeededBy,
}

/// Who would lose by a fresh start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NeededBy {
    Nobody,
    /// What they have been granted is recorded nowhere else.
    RunningPods,
    /// Running pods, and other software that uses the containerd with this root.
    AnyContainer {
        root: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    /// PEM, with a certificate.
    Certificate,
    /// PEM that ends with a private key.
    Key,
    /// A bbolt database.
    Bolt,
}

impl Format {
    /// How much of a file tells whether it is whole.
    pub fn bytes_to_read(self) -> u64 {
        if self == Self::Bolt { 2 * 65536 } else { u64::MAX }
    }

    /// A crash leaves a file empty, cut short, or with runs of zeros.
    pub fn is_whole(self, content: &[u8]) -> bool {
        let has_block = |label: &str| {
            let ends_it =
                |line: &str| line.starts_with("-----END") && line.trim_end().ends_with(label);
            !content.contains(&0) && String::from_utf8_lossy(content).lines().any(ends_it)
        };
        match self {
            Self::Json => serde_json::from_slice::<serde::de::IgnoredAny>(content).is_ok(),
            Self::Certificate => has_block("CERTIFICATE-----"),
            Self::Key => has_block("PRIVATE KEY-----"),
            // It starts afresh from an empty file, and needs only one of its first two pages.
            Self::Bolt => {
                let has_magic = |page: usize| {
                    content.get(page + 16..page + 20) == Some(&0xED0C_DAED_u32.to_ne_bytes())
                };
                let holds_both_pages = content.len() >= 2 * 4096;
                content.is_empty()
                    || (holds_both_pages && [0, 4096, 16384, 65536].into_iter().any(has_magic))
            }
        }
    }
}

impl RebuildableState {
    pub fn of_files(files: Vec<(PathBuf, Format)>, needed_by: NeededBy) -> Self {
        Self { set_aside: files.iter().map(|(path, _)| path.clone()).collect(), files, needed_by }
    }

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
        let formats = files.iter().map(|(format, _)| (PathBuf::new(), *format));
        let state = RebuildableState::of_files(formats.collect(), NeededBy::Nobody);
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
    fn a_database_is_torn_only_without_either_of_its_first_pages() {
        let with_pages = |pages: &[usize]| {
            let mut content = vec![0; 4 * 4096];
            for page in pages {
                content[page * 4096 + 16..][..4].copy_from_slice(&0xED0C_DAED_u32.to_ne_bytes());
            }
            content
        };
        for whole in [with_pages(&[0, 1]), with_pages(&[0]), with_pages(&[1]), Vec::new()] {
            assert!(Format::Bolt.is_whole(&whole));
        }
        assert!(!Format::Bolt.is_whole(&with_pages(&[])));
        assert!(!Format::Bolt.is_whole(&with_pages(&[0])[..100]));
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
