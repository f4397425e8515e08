//! Files in the repository that are generated from the code.

/// `path` is from the repository's root. As with snapshots, `INSTA_UPDATE=always` writes the file anew.
#[track_caller]
pub fn assert_current(path: &str, text: &str) {
    let file = format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(&file, text).unwrap_or_else(|error| panic!("{path}: {error}"));
    }
    let saved = std::fs::read_to_string(&file).unwrap_or_default();
    assert!(saved == text, "{path} is out of date: run `INSTA_UPDATE=always make unit`");
}
