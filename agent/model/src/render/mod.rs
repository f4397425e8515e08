//! What the generated files have in common.

pub mod systemd;

/// The first line of generated files whose format has comments.
pub const HEADER: &str = "# Written by nodegraft, which overwrites edits to this file.\n";

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("our own values have text keys") + "\n"
}

/// With the number of its format, as the store reads it.
pub fn stored(format: u32, value: &impl serde::Serialize) -> String {
    let mut document = serde_json::to_value(value).expect("our own values have text keys");
    document["format"] = format.into();
    json(&document)
}
