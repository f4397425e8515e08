//! Shell completions and man pages, made from the command line's own description.

use std::path::Path;

use artifacts::files::Explain;
use clap::CommandFactory;

use crate::cli::Cli;
use crate::failure::Failure;
use crate::output;

pub fn completions(shell: clap_complete::Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "nodegraft", &mut script);
    Ok(output::line(String::from_utf8_lossy(&script).trim_end())?)
}

pub fn pages(directory: &Path) -> Result<(), Failure> {
    Ok(clap_mangen::generate_to(Cli::command(), directory).or_explain("write in", directory)?)
}
