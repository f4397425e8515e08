//! Reads the configuration's bytes from where `-c` points.

use std::fs::File;
use std::io;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use model::config::{Credential, MAX_BYTES};
use model::diagnostic::FieldError;
use model::{Problem, Result, Secret};
use net::imds::Imds;

use crate::files::{Explain, MAX_TEXT_BYTES, read_one_past, read_up_to};

/// Gives at most one byte more than a configuration may have, so that the reader can refuse it.
pub async fn read(source: &str) -> Result<Vec<u8>> {
    match source.split_once("://") {
        None if source == "-" => {
            read_one_past(io::stdin(), MAX_BYTES).or_explain("read", Path::new("standard input"))
        }
        None => file(source),
        Some(("file", path)) => file(path),
        Some(("imds", "user-data")) => user_data().await,
        Some((scheme, _)) => Err(Problem::new(
            "cannot read the configuration",
            format!("this {scheme}:// source is not one that nodegraft knows"),
            "Give a path, file://PATH, - for standard input, or imds://user-data.",
        )),
    }
}

/// The secret itself, from its file if need be. `parse` checks it.
pub fn credential(
    credential: &Credential,
    name: &str,
    parse: fn(&str) -> Result<Secret, FieldError>,
) -> Result<Secret> {
    let path = match credential {
        Credential::Given(secret) => return Ok(secret.clone()),
        Credential::File(path) => Path::new(path),
    };
    let bytes =
        read_up_to(path, MAX_TEXT_BYTES).or_explain(&format!("read the {name} in"), path)?;
    parse(&model::text::decode(&bytes)).map_err(|FieldError { cause, fix }| {
        Problem::new(
            format!("cannot use the {name} in {}", path.display()),
            format!("it {cause}"),
            fix,
        )
    })
}

fn file(path: &str) -> Result<Vec<u8>> {
    let bytes = File::open(path).and_then(|file| read_one_past(file, MAX_BYTES));
    bytes.or_explain("read the configuration", Path::new(path))
}

async fn user_data() -> Result<Vec<u8>> {
    let fetch = async { Imds::open().await?.get("user-data").await };
    let bytes = fetch.await.map_err(|problem| {
        problem.during("cannot read the configuration from EC2 metadata").fixed_by(
            "imds://user-data needs an EC2 instance with user data. Elsewhere, give a file.",
        )
    })?;
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(bytes.into());
    }
    read_one_past(MultiGzDecoder::new(&bytes[..]), MAX_BYTES).map_err(|error| {
        Problem::new("cannot unpack the user data", error.to_string(), "Upload it again.")
    })
}
