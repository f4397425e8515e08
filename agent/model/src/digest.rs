use std::{fmt, io};

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// A SHA-256 digest. It is always 64 lower-case hex digits, so it is safe as a file name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes.as_ref());
        hasher.finish()
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_valid = text.len() == 64 && text.bytes().all(|b| b.is_ascii_hexdigit());
        if is_valid { Some(Self(text.to_ascii_lowercase())) } else { None }
    }

    /// Finds `file` in the output of `sha256sum`. A list of one entry may name any file, because
    /// publishers rename files after they sum them.
    pub fn from_checksums(list: &str, file: &str) -> Option<Self> {
        let entries: Vec<(Self, &str)> = list
            .lines()
            .filter_map(|line| {
                let mut words = line.split_whitespace();
                let digest = Self::parse(words.next()?)?;
                let name = words.next().unwrap_or_default().trim_start_matches('*');
                Some((digest, name.trim_start_matches("./")))
            })
            .collect();
        let alone = entries.len() == 1;
        entries.into_iter().find(|(_, name)| alone || *name == file).map(|(digest, _)| digest)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a SHA-256 digest")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Digests a stream.
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(hex::encode(self.0.finish()))
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_file_in_a_signed_list() {
        let [amd, arm] = ["amd", "arm"].map(Digest::of);
        let list = format!(
            "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{amd}  ./runc.amd64\n{arm} *runc.arm64\n"
        );
        assert_eq!(Digest::from_checksums(&list, "runc.amd64"), Some(amd));
        assert_eq!(Digest::from_checksums(&list, "runc.arm64"), Some(arm));
        assert_eq!(Digest::from_checksums(&list, "runc.s390x"), None);
    }

    #[test]
    fn a_single_entry_may_have_any_name() {
        let digest = Digest::of("kubelet");
        assert_eq!(Digest::from_checksums(&format!("{digest}  -\n"), "kubelet"), Some(digest));
        assert_eq!(Digest::from_checksums("<html>Not found</html>", "kubelet"), None);
    }
}
