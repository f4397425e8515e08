//! Reads and changes nested TOML tables by a key's path.

use toml::{Table, Value};

/// Merges tables key by key. Any other value of `over` replaces that of `base`.
pub fn merge(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(over)) => merge(inner, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

pub fn get<'a>(table: &'a Table, path: &[&str]) -> Option<&'a Value> {
    let (first, rest) = path.split_first()?;
    rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))
}

/// The value, unless it is missing or [empty](is_empty).
pub fn stated<'a>(table: &'a Table, path: &[&str]) -> Option<&'a Value> {
    get(table, path).filter(|value| !is_empty(value))
}

pub fn text<'a>(table: &'a Table, path: &[&str]) -> Option<&'a str> {
    stated(table, path)?.as_str()
}

/// The names and values of the table at `path`.
pub fn entries<'a>(table: &'a Table, path: &[&str]) -> Vec<(&'a String, &'a Value)> {
    get(table, path).and_then(Value::as_table).into_iter().flatten().collect()
}

/// `containerd config default` writes each unset key as an empty string, list or table.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Table(table) => table.values().all(is_empty),
        _ => false,
    }
}

pub fn take(table: &mut Table, path: &[&str]) -> Option<Value> {
    let (last, parents) = path.split_last()?;
    parents.iter().try_fold(table, |table, key| table.get_mut(*key)?.as_table_mut())?.remove(*last)
}

pub fn put(table: &mut Table, path: &[&str], value: Value) {
    let wrap =
        |inner: Value, key: &&str| Value::Table(Table::from_iter([((*key).to_owned(), inner)]));
    if let Value::Table(nested) = path.iter().rev().fold(value, wrap) {
        merge(table, nested);
    }
}
