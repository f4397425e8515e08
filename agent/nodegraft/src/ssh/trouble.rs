//! Turns what `ssh` and `sudo` say into a cause and a fix.

use host::last_lines;
use model::Problem;

use super::session::Session;

pub fn explain(session: &Session, said: &str) -> Problem {
    let Session { target, user, host_name, port, known_as, .. } = session;
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| said.contains(phrase));
    // The trouble may be a jump host's, which only ssh's own words name.
    let words = last_lines(said, 2).replace('\n', "; ");
    let (cause, fix) = if has(&["REMOTE HOST IDENTIFICATION HAS CHANGED"]) {
        let hinted = said.lines().map(str::trim).find(|line| line.starts_with("ssh-keygen "));
        let command = hinted.map_or(format!("ssh-keygen -R '{known_as}'"), Into::into);
        (
            "its host key has changed, so it may be another machine".into(),
            format!("If you have reinstalled it, forget the old key with `{command}`."),
        )
    } else if has(&["Host key verification failed"]) {
        let cause = if session.refuses_new_keys {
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
            format!("the name does not resolve ({words})"),
            "Check its spelling, or give the address.".into(),
        )
    } else if has(&["Connection refused"]) {
        (
            format!("nothing is listening ({words})"),
            "Start sshd there, or name its port with --ssh-port.".into(),
        )
    } else if has(&["No route to host", "Network is unreachable", "timed out"]) {
        (
            format!("it is unreachable ({words})"),
            format!(
                "Check that it is on, and that routes and firewalls allow TCP {port} to {host_name}."
            ),
        )
    } else if has(&["Permission denied (", "Too many authentication failures"]) {
        let key = target.key.as_ref().map_or("the agent's and the configured keys".into(), |key| {
            format!("the key {}", key.display())
        });
        (
            format!("the login is refused for the user {user} with {key} ({words})"),
            "Check --ssh-username and --ssh-key. A key needs mode 0600, and one with a passphrase needs `ssh-add`.".into(),
        )
    } else if has(&["Please login as"]) {
        (
            format!("the login is refused for the user {user} ({words})"),
            "Name that user with --ssh-username.".into(),
        )
    } else if has(&["a password is required", "authentication is required"]) {
        (
            format!("sudo wants a password from {user}"),
            format!("Add `{user} ALL=(ALL) NOPASSWD: ALL` with `visudo`, or log in as root."),
        )
    } else if has(&["sudo"]) {
        (
            format!("{user} cannot use sudo ({words})"),
            "Allow that with no password or terminal, or log in as root.".into(),
        )
    } else {
        (
            if words.is_empty() { "the connection ended with no answer".into() } else { words },
            format!("Check that `ssh -p {port} {user}@{} true` works.", target.host),
        )
    };
    Problem::new(format!("cannot work on {} over SSH", target.name), cause, fix)
}
