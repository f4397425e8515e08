//! Results, on standard output.

use std::io::{ErrorKind, Write};
use std::path::Path;

use model::Result;
use model::health::Check;
use serde::Serialize;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
}

/// A result that can also be shown to people.
pub trait Report: Serialize {
    /// Sentences, which come before the table.
    fn lines(&self) -> Vec<String> {
        Vec::new()
    }

    fn rows(&self) -> Vec<Vec<String>> {
        Vec::new()
    }
}

pub fn row<const N: usize>(cells: [&dyn ToString; N]) -> Vec<String> {
    cells.map(ToString::to_string).into()
}

pub fn check_rows(checks: &[Check]) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for check in checks {
        rows.push(row([&check.result, &check.name, &check.detail.replace('\n', " ")]));
        if let Some(fix) = &check.fix {
            rows.push(row([&"", &"", &format!("fix: {fix}")]));
        }
    }
    rows
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Like `relay (udp)`.
pub fn path_label(path: &impl std::fmt::Display, relay_protocol: Option<&str>) -> String {
    relay_protocol.map_or_else(|| path.to_string(), |protocol| format!("{path} ({protocol})"))
}

pub fn report(result: &impl Report, format: Format) -> Result<()> {
    match format {
        Format::Table => {
            line([result.lines(), vec![table(&result.rows())]].concat().join("\n").trim_end())
        }
        Format::Json => json(result),
        Format::Yaml => {
            line(serde_yaml::to_string(result).expect("reports are plain data").trim_end())
        }
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&serde_json::to_string_pretty(value).expect("reports are plain data"))
}

pub fn line(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(artifacts::files::problem("write to", Path::new("standard output"), &error))
        }
        _ => Ok(()),
    }
}

pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column).unwrap_or(0)));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
