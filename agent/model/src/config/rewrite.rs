//! Writes trees as block YAML that reads back to the same values.

use super::yaml::{self, Node, Pair, Value};

pub fn documents<'a>(roots: impl Iterator<Item = &'a Node>) -> String {
    let document = |root| {
        let mut out = String::new();
        write(root, &mut out, 0);
        out.trim_start().to_owned() + "\n"
    };
    roots.map(document).collect::<Vec<_>>().join("---\n")
}

fn write(node: &Node, out: &mut String, depth: usize) {
    let indent = "  ".repeat(depth);
    match &node.value {
        Value::Scalar { .. } if node.is_null() && node.text() != Some("null") => {}
        Value::Scalar { text, plain: true } if needs_no_quotes(text) => out.extend([" ", text]),
        Value::Scalar { text, .. } if fits_a_block(text) => {
            out.push_str(" |");
            text.lines().for_each(|line| out.extend(["\n", &indent, line]));
        }
        Value::Scalar { text, .. } => out.extend([" ", &quoted(text)]),
        Value::List(items) if items.is_empty() => out.push_str(" []"),
        Value::Map(pairs) if pairs.is_empty() => out.push_str(" {}"),
        Value::List(items) => items.iter().for_each(|item| {
            out.extend(["\n", &indent, "-"]);
            write(item, out, depth + 1);
        }),
        Value::Map(pairs) => pairs.iter().for_each(|Pair { key, node, .. }| {
            let simple = key.starts_with(|c: char| c.is_ascii_alphabetic())
                && key.chars().all(|c| c.is_ascii_alphanumeric() || "./_-".contains(c));
            out.extend(["\n", &indent, &if simple { key.clone() } else { quoted(key) }, ":"]);
            write(node, out, depth + 1);
        }),
    }
}

/// Text that was bare between brackets, such as `|x`, can mean something else in a block.
fn needs_no_quotes(text: &str) -> bool {
    let read = yaml::parse(&format!("- {text}\n"), 0).unwrap_or_default();
    matches!(&read[..], [Node { value: Value::List(items), .. }]
        if matches!(&items[..], [item] if item.text() == Some(text)))
}

/// JSON's quoting is also YAML's, but leaves some characters raw that a file may not hold.
fn quoted(text: &str) -> String {
    let escape = |c: char| {
        if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() {
            c.to_string()
        } else {
            format!("\\U{:08X}", u32::from(c))
        }
    };
    serde_json::Value::from(text).to_string().chars().map(escape).collect()
}

fn fits_a_block(text: &str) -> bool {
    text.ends_with('\n')
        && !text.ends_with("\n\n")
        && !text.starts_with(char::is_whitespace)
        && text.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic())
}
