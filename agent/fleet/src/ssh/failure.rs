//! Turns what `ssh` and `sudo` say into a cause and a fix. Each has one exit status for all its
//! failures, so the advice is picked by their text.

use model::Problem;
use model::text::last_lines;

use super::settings::SshSettings;
use super::target::Target;

pub fn explain(target: &Target, settings: &SshSettings, stderr: &str) -> Problem {
    let SshSettings { user, host_name, port, known_as, .. } = settings;
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| stderr.contains(phrase));
    // The failure may be a jump host's, which only ssh's own text names.
    let tail = last_lines(stderr, 2).replace('\n', "; ");
    let (cause, fix) = if has(&["REMOTE HOST IDENTIFICATION HAS CHANGED"]) {
        let hinted = stderr.lines().map(str::trim).find(|line| line.starts_with("ssh-keygen "));
        let command = hinted.map_or(format!("ssh-keygen -R '{known_as}'"), Into::into);
        (
            "its host key has changed, so it may be another machine".into(),
            format!("If you have reinstalled it, forget the old key with `{command}`."),
        )
    } else if has(&["Host key verification failed"]) {
        let cause = if settings.refuses_new_keys {
            "its host key is not known, and StrictHostKeyChecking is set to refuse new ones"
        } else {
            "its host key, or a jump host's, is not known, and ssh does not offer to add it"
        };
        (
            cause.into(),
            format!(
                "Add the key to known_hosts, as by logging in once with `ssh -o StrictHostKeyChecking=ask -p {port} {user}@{}`.",
                target.host
            ),
        )
    } else if has(&["Could not resolve hostname", "open failed: connect failed: Name or"]) {
        (
            format!("the name does not resolve ({tail})"),
            "Check its spelling, or give the address.".into(),
        )
    } else if has(&["Connection refused"]) {
        (
            format!("nothing is listening ({tail})"),
            "Start sshd there, or name its port with --ssh-port.".into(),
        )
    } else if has(&["No route to host", "Network is unreachable", "Host is down", "timed out"]) {
        (
            format!("it is unreachable ({tail})"),
            format!(
                "Check that it is on, and that routes and firewalls allow TCP {port} to {host_name}."
            ),
        )
    } else if has(&["Permission denied (", "Too many authentication failures"]) {
        let key = target.key.as_ref().map_or("the agent's and the configured keys".into(), |key| {
            format!("the key {}", key.display())
        });
        (
            format!("the login is refused for the user {user} with {key} ({tail})"),
            "Check --ssh-username and --ssh-key. A key needs mode 0600, and one with a passphrase needs `ssh-add`.".into(),
        )
    } else if has(&["Please login as"]) {
        (
            format!("the login is refused for the user {user} ({tail})"),
            "Name that user with --ssh-username.".into(),
        )
    } else if has(&["a password is required", "authentication is required"]) {
        (
            format!("sudo wants a password from {user}"),
            format!("Add `{user} ALL=(ALL) NOPASSWD: ALL` with `visudo`, or log in as root."),
        )
    } else if has(&["sudo"]) {
        (
            format!("{user} cannot use sudo ({tail})"),
            "Allow that with no password or terminal, or log in as root.".into(),
        )
    } else {
        (
            if tail.is_empty() { "the connection ended with no answer".into() } else { tail },
            format!("Check that `ssh -p {port} {user}@{} true` works.", target.host),
        )
    };
    Problem::new(format!("cannot work on {} over SSH", target.name), cause, fix)
}
