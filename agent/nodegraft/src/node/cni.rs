//! What the container runtime runs as `nodegraft-cni`.

use std::path::Path;

use artifacts::files::Explain;

use crate::failure::Failure;
use crate::output;

pub async fn run() -> Result<(), Failure> {
    let config = std::io::read_to_string(std::io::stdin());
    let reply = firewall::cni::run(&config.or_explain("read", Path::new("standard input"))?).await;
    output::line(reply.json.trim_end())?;
    if reply.succeeded { Ok(()) } else { Err(Failure::Reported) }
}
