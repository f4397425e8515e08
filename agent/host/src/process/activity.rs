//! Whether a process and its descendants are at work, going by `/proc`.

use std::fs;

/// A hundredth of a core over the sampling interval. apt uses less than that to poll a silent dpkg.
const BUSY_TICKS: u64 = 10;
/// More than a shell loop that only waits would write.
const BUSY_BYTES: u64 = 4096;

pub struct Activity {
    root: u32,
    last: Usage,
}

/// Both include the children that have exited, such as a build's compilers.
#[derive(Clone, Copy, Default)]
struct Usage {
    cpu_ticks: u64,
    bytes_written: u64,
}

pub struct ProcessEntry {
    pub id: u32,
    pub name: String,
    pub is_zombie: bool,
    parent: u32,
    cpu_ticks: u64,
}

impl Activity {
    pub fn of(root: u32) -> Self {
        Self { root, last: Usage::default() }
    }

    /// Since the last call.
    pub fn has_worked(&mut self) -> bool {
        let before = std::mem::replace(&mut self.last, usage_of_tree(self.root));
        self.last.cpu_ticks.abs_diff(before.cpu_ticks) >= BUSY_TICKS
            || self.last.bytes_written.abs_diff(before.bytes_written) >= BUSY_BYTES
    }
}

fn usage_of_tree(root: u32) -> Usage {
    let mut others = all_processes();
    let mut pending: Vec<_> = others.extract_if(.., |entry| entry.id == root).collect();
    let mut usage = Usage::default();
    while let Some(entry) = pending.pop() {
        usage.cpu_ticks += entry.cpu_ticks;
        usage.bytes_written += bytes_written(entry.id).unwrap_or(0);
        pending.extend(others.extract_if(.., |other| other.parent == entry.id));
    }
    usage
}

fn bytes_written(id: u32) -> Option<u64> {
    let counters = fs::read_to_string(format!("/proc/{id}/io")).ok()?;
    counters.lines().find_map(|line| line.strip_prefix("wchar: "))?.parse().ok()
}

pub fn all_processes() -> Vec<ProcessEntry> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| ProcessEntry::of(entry.file_name().to_str()?.parse().ok()?))
        .collect()
}

impl ProcessEntry {
    pub fn of(id: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        // The name may hold spaces and brackets.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        let times = fields.get(11..15)?;
        Some(Self {
            id,
            name: name.into(),
            is_zombie: fields[0] == "Z",
            parent: fields[1].parse().ok()?,
            cpu_ticks: times.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_work_of_a_descendant_counts_and_a_wait_does_not() {
        let script = "while read line; do sh -c 'head -c 100000 /dev/zero > /dev/null'; echo; done";
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let mut activity = Activity::of(shell.id());

        writeln!(shell.stdin.as_ref().unwrap()).unwrap();
        BufReader::new(shell.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        assert!(activity.has_worked());
        assert!(!activity.has_worked());
        shell.wait().unwrap();
    }
}
