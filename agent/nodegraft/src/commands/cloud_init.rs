use std::time::Duration;

use artifacts::files::{self, Explain};
use fleet::cloud_init::{self, DownloadUrl};
use fleet::issued_user_data::{self, Download, UserDataOptions};
use model::{Digest, Problem, Result, config};

use super::joining::Joining;
use crate::cli::CloudInit;
use crate::console::Console;
use crate::failure::Failure;
use crate::output;

const DEFAULT_LIFE: Duration = Duration::from_secs(24 * 3600);

pub async fn run(arguments: CloudInit) -> Result<(), Failure> {
    let CloudInit { source, join, count, expires, url, sha256, arch, node } = arguments;
    let download = match url {
        Some(url) => Download::Given(DownloadUrl::parse(&url)?, digest(sha256.as_deref())?),
        None => Download::Stored(super::architecture(arch.as_deref())?),
    };
    let Joining { config, issuer } =
        Joining::load(&join, &source, &node.overrides(), config::read).await?;
    super::config::check_class(&config)?;
    Ok(match (issuer, download) {
        (Some(issuer), download) => {
            let life = expires.unwrap_or(DEFAULT_LIFE);
            let options = UserDataOptions { config: &config, download, count, life };
            issued_user_data::print(&issuer, options, &Console).await
        }
        (None, Download::Given(url, digest)) if count.is_none() && expires.is_none() => {
            output::line(&cloud_init::render(&config, &url, &digest))
        }
        (None, _) => Err(Problem::new(
            "cannot use --count or --expires",
            "the configuration has a credential of its own, and none is made",
            "Leave them out, or name the cluster with --cluster, --kubeconfig or --context.",
        )),
    }?)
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
