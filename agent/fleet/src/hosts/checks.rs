//! What is asked of a host before a job is sent to it.

use model::drain::EMPTYDIR_FLAG;
use model::{Problem, Result, paths};

use crate::ssh::SshClient;

/// Runs a shell condition on the host.
async fn holds(ssh: &SshClient, condition: &str) -> Result<bool> {
    let script =
        format!("if {condition}; then echo nodegraft holds yes; else echo nodegraft holds no; fi");
    let mut answer = None;
    let exit = ssh.run(&script, &[], |_, text| answer = Some(text == "yes")).await?;
    answer.ok_or_else(|| ssh.explain(&exit))
}

pub async fn is_node(ssh: &SshClient) -> Result<bool> {
    holds(ssh, &format!("systemctl is-active --quiet {}", paths::KUBELET_UNIT)).await
}

/// The host's own nodegraft drains it, and one that lacks the flags would delete without asking.
pub async fn drains_safely(ssh: &SshClient) -> Result<()> {
    let agent = paths::AGENT;
    let has_flags =
        format!("[ ! -x {agent} ] || {agent} upgrade --help | grep -qe {EMPTYDIR_FLAG}");
    if holds(ssh, &has_flags).await? {
        return Ok(());
    }
    Err(Problem::new(
        "cannot drain that machine",
        "its nodegraft is too old to check what a drain would delete",
        "Upgrade nodegraft on it first, with its package or with `nodegraft add`.",
    ))
}
