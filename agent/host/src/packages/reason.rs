//! Finds the reason for a failure in a package manager's output, to quote it. Its last lines often say
//! only that something before them has failed.

use model::text::last_lines;

use crate::process::Output;

const MOST_LINES: usize = 8;

pub fn of(output: &Output) -> String {
    match quote(&output.stdout, &output.stderr) {
        Some(quote) => format!("{} said: {quote}", output.tool),
        None => output.error_message(),
    }
}

fn quote(stdout: &str, stderr: &str) -> Option<String> {
    let lines = Vec::from_iter(stdout.lines().chain(stderr.lines()).map(str::trim));
    let is_dpkgs = |line: &&str| line.starts_with("dpkg: error");
    let starts_reason = |line: &&str| {
        let starts = ["E: ", "Error", "No match for argument", "Failed to resolve"];
        line.ends_with("unmet dependencies:") || starts.iter().any(|start| line.starts_with(start))
    };
    // A package's script prints its complaint before dpkg reports that the script has failed.
    let first = match lines.iter().position(is_dpkgs) {
        Some(line) => line.saturating_sub(3),
        None => lines.iter().position(starts_reason)?,
    };
    let reason = lines[first..].iter().copied().filter(|line| !line.is_empty()).take(MOST_LINES);
    Some(last_lines(&Vec::from_iter(reason).join("\n"), MOST_LINES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apts_unmet_dependencies_are_quoted() {
        let stdout = "Reading package lists...\nThe following packages have unmet dependencies:\n \
            iptables : Depends: libxtables12 (= 1.8.9-2) but 1.8.7-1 is to be installed\n";
        let stderr = "E: Unable to correct problems, you have held broken packages.\n";
        let quote = quote(stdout, stderr).unwrap();
        assert!(quote.contains("Depends: libxtables12") && quote.ends_with("broken packages."));
        assert!(!quote.contains("Reading"));
    }

    #[test]
    fn what_a_script_has_said_before_dpkgs_error_is_quoted() {
        let stdout = format!(
            "{}cannot write: No space left on device\ndpkg: error processing package kmod (--configure):\n{}",
            "Unpacking something ...\n".repeat(20),
            "Setting up something else ...\n".repeat(20),
        );
        let stderr = "E: Sub-process /usr/bin/dpkg returned an error code (1)\n";
        assert!(quote(&stdout, stderr).unwrap().contains("No space left"));
    }

    #[test]
    fn the_start_of_dnfs_long_list_of_problems_is_quoted() {
        let stderr = format!(
            "Error: \n Problem: nothing provides selinux-policy >= 40\n{}",
            "  - cannot install the best candidate\n".repeat(20)
        );
        assert!(quote("", &stderr).unwrap().contains("nothing provides selinux-policy"));
        assert_eq!(quote("Killed\n", ""), None);
    }
}
