//! The command line that a host's nodegraft gets.

use std::time::Duration;

use model::drain::{Deletions, EMPTYDIR_FLAG, UNMANAGED_FLAG};

pub const CONFIG_FROM_STDIN: &str = "--config-source=-";

/// `--manifest-override` and `--private-mode`. A path is one on the host.
#[derive(Clone, Copy, Default)]
pub struct MirrorFlags<'a> {
    pub manifest: Option<&'a str>,
    pub private_mode: bool,
}

pub struct Arguments(Vec<String>);

impl Arguments {
    pub fn new(words: &[&str]) -> Self {
        Self(words.iter().map(|&word| word.into()).collect())
    }

    pub fn with(mut self, words: impl IntoIterator<Item = String>) -> Self {
        self.0.extend(words);
        self
    }

    pub fn switch(self, flag: &str, is_set: bool) -> Self {
        if is_set { self.with([flag.into()]) } else { self }
    }

    pub fn duration(self, flag: &str, duration: Duration) -> Self {
        self.with([format!("{flag}={}ms", duration.as_millis())])
    }

    pub fn skips(self, names: &[String]) -> Self {
        self.with(names.iter().map(|name| format!("--skip={name}")))
    }

    pub fn mirror(self, mirror: MirrorFlags<'_>) -> Self {
        self.with(mirror.manifest.map(|location| format!("--manifest-override={location}")))
            .switch("--private-mode", mirror.private_mode)
    }

    pub fn deletions(self, allowed: Deletions) -> Self {
        self.switch(EMPTYDIR_FLAG, allowed.empty_dir_data)
            .switch(UNMANAGED_FLAG, allowed.unmanaged_pods)
    }

    pub fn finish(self) -> Vec<String> {
        self.0
    }
}
