//! One key of a configuration file, and its part of a JSON Schema.

use serde_json::{Map, Value, json};

#[derive(Clone)]
pub enum Shape {
    /// A number is read as its text.
    Text,
    Number,
    Boolean,
    OneOf(Vec<&'static str>),
    Block(Vec<Key>),
    List(Box<Shape>),
    /// Its keys are the user's own.
    Map(Box<Shape>),
    Either(Box<[Shape; 2]>),
    Any,
}

#[derive(Clone)]
pub struct Key {
    name: &'static str,
    shape: Shape,
    meaning: &'static str,
    is_required: bool,
    /// The page of the manual that says more.
    page: Option<&'static str>,
}

impl Key {
    pub fn new(name: &'static str, shape: Shape, meaning: &'static str) -> Self {
        Self { name, shape, meaning, is_required: false, page: None }
    }

    pub fn text(name: &'static str, meaning: &'static str) -> Self {
        Self::new(name, Shape::Text, meaning)
    }

    pub fn boolean(name: &'static str, meaning: &'static str) -> Self {
        Self::new(name, Shape::Boolean, meaning)
    }

    pub fn block(name: &'static str, meaning: &'static str, keys: Vec<Key>) -> Self {
        Self::new(name, Shape::Block(keys), meaning)
    }

    pub fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    pub fn see(self, page: &'static str) -> Self {
        Self { page: Some(page), ..self }
    }

    fn to_schema(&self) -> Value {
        let mut schema = self.shape.to_schema();
        schema["description"] = self.meaning.into();
        if let Some(page) = self.page {
            schema["x-manual"] = page.into();
        }
        schema
    }
}

impl Shape {
    pub fn one_of(values: impl IntoIterator<Item = &'static str>) -> Self {
        Self::OneOf(values.into_iter().collect())
    }

    pub fn list(item: Self) -> Self {
        Self::List(item.into())
    }

    pub fn map(value: Self) -> Self {
        Self::Map(value.into())
    }

    pub fn or(self, other: Self) -> Self {
        Self::Either([self, other].into())
    }

    pub fn one_or_more_texts() -> Self {
        Self::Text.or(Self::list(Self::Text))
    }

    /// As labels and tags are. An unquoted `true` is a word like any other there.
    pub fn words_by_name() -> Self {
        Self::map(Self::Text.or(Self::Boolean))
    }

    /// The rules of a firewall. `far_end` is the key for the networks.
    pub fn allow_rules(far_end: &'static str) -> Self {
        Self::list(Self::Block(vec![
            Key::new(
                "ports",
                Self::one_or_more_texts(),
                "Such as `22/tcp` or `8000-8100/udp`. Default: all, if the rule names networks",
            ),
            Key::new(
                far_end,
                Self::one_or_more_texts(),
                "IPv4 addresses and CIDRs. Default: all, if the rule names ports",
            ),
        ]))
    }

    pub fn to_schema(&self) -> Value {
        match self {
            Self::Text => json!({"type": ["string", "number"]}),
            Self::Number => json!({"type": "integer"}),
            Self::Boolean => json!({"type": "boolean"}),
            Self::OneOf(values) => json!({"enum": values}),
            Self::Block(keys) => {
                let described = keys.iter().map(|key| (key.name.to_owned(), key.to_schema()));
                let mut schema = json!({
                    "type": "object",
                    "properties": Map::from_iter(described),
                    "additionalProperties": false,
                });
                let required = keys.iter().filter(|key| key.is_required).map(|key| key.name);
                if required.clone().next().is_some() {
                    schema["required"] = required.collect();
                }
                schema
            }
            Self::List(item) => json!({"type": "array", "items": item.to_schema()}),
            Self::Map(value) => {
                json!({"type": "object", "additionalProperties": value.to_schema()})
            }
            Self::Either(shapes) => json!({"anyOf": shapes.each_ref().map(Self::to_schema)}),
            Self::Any => json!({}),
        }
    }
}
