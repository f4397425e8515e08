use artifacts::files::{self, Explain};
use fleet::cloud_init::{self, DownloadUrl};
use model::{Digest, Problem, Result};

use crate::cli::CloudInit;
use crate::failure::Failure;
use crate::output;

pub async fn run(arguments: CloudInit) -> Result<(), Failure> {
    let url = DownloadUrl::parse(&arguments.url)?;
    let digest = digest(arguments.sha256.as_deref())?;
    let config = super::config::load_folded(&arguments.source, &arguments.node.overrides()).await?;
    Ok(output::line(&cloud_init::render(&config, &url, &digest))?)
}

/// The one that `--sha256` gives, or else this binary's.
fn digest(given: Option<&str>) -> Result<Digest> {
    match given {
        Some(text) => super::sha256(text),
        None if cfg!(target_feature = "crt-static") => {
            let own = crate::platform::own_binary();
            files::digest(&own).or_explain("read", &own)
        }
        None => Err(Problem::new(
            "cannot pin this binary's hash",
            "it is linked dynamically, and other machines need the static build",
            super::SHA256_FIX,
        )),
    }
}
