//! Reads the small text files from which detection learns about the machine.

use std::fs;
use std::path::Path;

use artifacts::files;

/// Without surrounding whitespace. Empty if the file cannot be read.
pub fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).trim().to_owned()
}

/// The lines in force in the package manager's lists of repositories, apart from our own lists.
/// An empty line ends each file, as it does a stanza.
pub fn foreign_sources() -> Vec<String> {
    let folders = ["/etc/apt/sources.list.d", "/etc/yum.repos.d"];
    let lists = folders.iter().flat_map(|folder| files::list(Path::new(folder)));
    let mut lines = Vec::new();
    for path in lists.chain(["/etc/apt/sources.list".into()]) {
        let read =
            path.extension().is_some_and(|ext| ext == "list" || ext == "sources" || ext == "repo");
        let ours =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"nodegraft-"));
        let content = if read && !ours { text(&path) } else { String::new() };
        lines.extend(content.lines().filter(|line| !line.trim().starts_with('#')).map(Into::into));
        lines.push(String::new());
    }
    lines
}
