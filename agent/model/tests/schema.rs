//! The JSON Schemas agree with the readers, and the published files and the manual with the schemas.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::fmt::Write;

use nodegraft_model::config::{self, Overrides, hub_schema, node_schema};
use nodegraft_model::diagnostic::Diagnostic;
use serde_json::{Value, json};
use test_support::generated::assert_current;

const STRANGE: &str = "zzzzzzzz";

#[derive(Clone, PartialEq)]
enum Step {
    Key(String),
    Item,
    Entry,
}

/// A part of a schema, and the way to it from the document's root.
struct Place<'a> {
    steps: Vec<Step>,
    schema: &'a Value,
    is_required: bool,
}

impl Place<'_> {
    /// A document that has `value` here, and nothing else.
    fn document_with(&self, value: Value) -> Vec<u8> {
        let wrap = |inner, step: &Step| match step {
            Step::Key(name) => json!({name: inner}),
            Step::Item => json!([inner]),
            Step::Entry => json!({"example.com": inner}),
        };
        self.steps.iter().rev().fold(value, wrap).to_string().into()
    }

    fn path(&self) -> String {
        let words = self.steps.iter().map(|step| match step {
            Step::Key(name) => format!(".{name}"),
            Step::Item => "[]".into(),
            Step::Entry => ".NAME".into(),
        });
        words.collect::<String>().trim_start_matches('.').into()
    }
}

fn places<'a>(place: Place<'a>, all: &mut Vec<Place<'a>>) {
    let Place { steps, schema, .. } = &place;
    let below = |step: Option<Step>, schema, is_required| Place {
        steps: steps.iter().cloned().chain(step).collect(),
        schema,
        is_required,
    };
    let mut inner = Vec::new();
    for (name, key) in schema["properties"].as_object().into_iter().flatten() {
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
        inner.push(below(Some(Step::Key(name.clone())), key, is_required));
    }
    let parts = [(Step::Item, &schema["items"]), (Step::Entry, &schema["additionalProperties"])];
    for (step, part) in parts.into_iter().filter(|(_, part)| part.is_object()) {
        inner.push(below(Some(step), part, false));
    }
    inner.extend(
        schema["anyOf"].as_array().into_iter().flatten().map(|one| below(None, one, false)),
    );
    all.push(place);
    inner.into_iter().for_each(|place| places(place, all));
}

fn all_places(schema: &Value) -> Vec<Place<'_>> {
    let mut all = Vec::new();
    places(Place { steps: Vec::new(), schema, is_required: false }, &mut all);
    all
}

/// The names that a message offers after one of these beginnings.
fn offered(errors: &[Diagnostic], cause: &str, beginnings: &[&str]) -> BTreeSet<String> {
    let fixes = errors.iter().filter(|error| error.cause.contains(cause)).map(|error| &error.fix);
    let lists = fixes.filter_map(|fix| beginnings.iter().find_map(|words| fix.strip_prefix(words)));
    lists.flat_map(|list| list.trim_end_matches('.').split(", ")).map(Into::into).collect()
}

fn assert_agrees(schema: &Value, errors_of: impl Fn(&[u8]) -> Vec<Diagnostic>) {
    let all = all_places(schema);
    assert!(all.len() > 40);
    for place in &all {
        let path = place.path();
        let here =
            || all.iter().filter(|other| other.steps == place.steps).map(|other| other.schema);
        let errors = errors_of(&place.document_with(json!({STRANGE: 1})));
        let keys = here()
            .filter_map(|schema| schema["properties"].as_object())
            .flat_map(|keys| keys.keys());
        let known = offered(&errors, "unknown field", &["Remove it; the fields here are "]);
        assert_eq!(known, keys.cloned().collect(), "the keys of {path}");

        let errors = errors_of(&place.document_with(STRANGE.into()));
        let values = here().filter_map(|schema| schema["enum"].as_array()).flatten();
        let values = values.map(|value| value.as_str().unwrap().to_owned());
        // A taint's effect is checked only beside its key.
        if !path.ends_with(".effect") {
            let known = offered(&errors, "is not known", &["Use one of ", "Use "]);
            assert_eq!(known, values.collect(), "the values of {path}");
        }
        let wants = |words: &str| errors.iter().any(|error| error.cause == words);
        let is = |kind: &str| place.schema["type"] == kind;
        if here().count() == 1 {
            assert_eq!(wants("expected true or false"), is("boolean"), "{path}");
            assert_eq!(wants("expected a list"), is("array"), "{path}");
        }
    }
}

#[test]
fn the_nodes_schema_has_the_keys_and_values_that_are_read() {
    assert_agrees(&node_schema()["else"], |text| config::read(text, &Overrides::default()).errors);
}

#[test]
fn the_hubs_schema_has_the_keys_and_values_that_are_read() {
    assert_agrees(&hub_schema(), |text| config::read_hub(text).unwrap_err());
}

#[test]
fn the_published_schemas_are_current() {
    for (name, schema) in [("node", node_schema()), ("hub", hub_schema())] {
        assert_current(
            &format!("packaging/schemas/nodegraft-{name}.schema.json"),
            &format!("{schema:#}\n"),
        );
    }
}

fn kind_of(schema: &Value) -> String {
    let each = |key: &str, word: fn(&Value) -> String, between| {
        schema[key].as_array().map(|all| Vec::from_iter(all.iter().map(word)).join(between))
    };
    let choices = each("enum", |value| format!("`{}`", value.as_str().unwrap()), ", ");
    choices.or(each("anyOf", kind_of, " or ")).unwrap_or_else(|| match schema["type"].as_str() {
        Some("array") if schema["items"]["enum"].is_array() => {
            format!("list of {}", kind_of(&schema["items"]))
        }
        Some("array") => "list".into(),
        Some("object") if schema["properties"].is_object() => "block".into(),
        Some("object") => "map".into(),
        Some(other) => other.into(),
        None => "text".into(),
    })
}

/// A table of the keys under `spec`.
fn table(schema: &Value) -> String {
    let mut text = String::from("| Key | Value | Meaning |\n|---|---|---|\n");
    for place in all_places(&schema["properties"]["spec"]).iter().skip(1) {
        let Some(meaning) = place.schema["description"].as_str() else { continue };
        let required = if place.is_required { ". Required" } else { "" };
        let page = place.schema["x-manual"].as_str();
        let more = page.map(|page| format!(". [More]({page})")).unwrap_or_default();
        let kind = kind_of(place.schema);
        writeln!(text, "| `{}` | {kind} | {meaning}{required}{more} |", place.path()).unwrap();
    }
    text
}

#[test]
fn the_manuals_list_of_keys_is_current() {
    let page = format!(
        "# Configuration keys\n\n\
         This page is generated from the code. All keys are under `spec`. [Configuration](configuration.md) says how a file is read,\n\
         and how an editor completes it.\n\n\
         ## NodeConfig\n\n{}\n## HubConfig\n\n{}",
        table(&node_schema()["else"]),
        table(&hub_schema()),
    );
    assert_current("docs/keys.md", &page);
}
