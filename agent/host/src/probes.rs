//! Questions about the machine that no reconcile has to ask.

use crate::process::Command;

/// What a command prints, or why it printed nothing.
pub async fn transcript(command: &str, arguments: &[&str]) -> String {
    match Command::new(command, arguments).output().await {
        Ok(output) => output.stdout + &output.stderr,
        Err(problem) => problem.one_line(),
    }
}

/// Whether the kernel counts its clock as kept in step, by whichever service.
pub async fn clock_is_synchronized() -> bool {
    let answer = Command::new("timedatectl", ["show", "--property=NTPSynchronized"]).answer().await;
    answer.is_some_and(|answer| answer.trim().ends_with("=yes"))
}

/// The soft limit of this process with that name in `/proc/self/limits`. `None` is no limit.
pub fn limit(name: &str) -> Option<u64> {
    let table = std::fs::read_to_string("/proc/self/limits").ok()?;
    table.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
