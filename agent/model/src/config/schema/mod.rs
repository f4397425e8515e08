//! Describes the keys of the configuration files, for editors and for the manual. A test holds it to
//! what the readers take.

mod hub;
mod key;
mod node;

use serde_json::{Value, json};

use self::key::{Key, Shape};
use super::pools;

const DIALECT: &str = "http://json-schema.org/draft-07/schema#";

/// The JSON Schema of a `NodeConfig`. It lets the documents of a pool beside it pass unchecked.
pub fn node_schema() -> Value {
    let document = document("node.eks.aws/v1alpha1", "NodeConfig", node::spec());
    json!({
        "$schema": DIALECT,
        "title": "NodeConfig",
        "if": {"required": ["kind"], "properties": {"kind": {"enum": pools::KINDS}}},
        "then": true,
        "else": document,
    })
}

/// The JSON Schema of a `HubConfig`.
pub fn hub_schema() -> Value {
    let mut schema = document("nodegraft.io/v1alpha1", "HubConfig", hub::spec());
    schema["$schema"] = DIALECT.into();
    schema["title"] = "HubConfig".into();
    schema["required"] = json!(["apiVersion", "kind", "spec"]);
    schema
}

fn document(api_version: &'static str, kind: &'static str, spec: Vec<Key>) -> Value {
    let keys = vec![
        Key::new("apiVersion", Shape::one_of([api_version]), "The version of the format"),
        Key::new("kind", Shape::one_of([kind]), "The kind of document"),
        Key::new("metadata", Shape::map(Shape::Any), "Accepted and ignored"),
        Key::block("spec", "The settings", spec),
    ];
    Shape::Block(keys).to_schema()
}
