//! The fixtures in `tests/formats`: what releases have stored and sent.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub fn fixture(name: &str) -> Vec<u8> {
    let path = format!("{}/../formats/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// A fixture of JSON is a list of documents.
pub fn documents(name: &str) -> Vec<Value> {
    serde_json::from_slice(&fixture(name)).expect("a list of documents")
}

/// Each document is read as a `T`, and written again with nothing lost or changed.
pub fn assert_kept<T: Serialize + DeserializeOwned>(name: &str) {
    for mut old in documents(name) {
        let read: T = serde_json::from_value(old.clone()).unwrap_or_else(|e| panic!("{name}: {e}"));
        let new = serde_json::to_value(read).expect("what was read can be written");
        // The store adds and checks this one.
        old.as_object_mut().map(|fields| fields.remove("format"));
        assert_within(&old, &new, name);
    }
}

fn assert_within(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or_else(|| panic!("{path}: {key} is lost"));
                assert_within(old, new, &format!("{path}/{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_within(old, new, path));
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}
