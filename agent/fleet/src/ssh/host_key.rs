//! A host key that `known_hosts` does not have, and the user's decision about it.

use std::collections::BTreeMap;
use std::fmt;

use model::{Problem, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::frontend::{Frontend, Prompt};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostKey {
    /// As `known_hosts` would name it.
    host: String,
    algorithm: String,
    fingerprint: String,
}

impl fmt::Display for HostKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {})", self.host, self.algorithm, self.fingerprint)
    }
}

impl HostKey {
    /// `None` for any other prompt, and for a host that is known by a key of another type, which
    /// is not a new host.
    pub fn from_prompt(prompt: &str) -> Option<Self> {
        let (host, rest) = prompt.strip_prefix("The authenticity of host '")?.split_once(" (")?;
        let (_, rest) = rest.split_once("' can't be established.\n")?;
        let (algorithm, rest) = rest.split_once(" key fingerprint is")?;
        let fingerprint = rest.trim_start_matches(':').split_whitespace().next()?;
        Some(Self {
            host: host.to_owned(),
            algorithm: algorithm.to_owned(),
            fingerprint: fingerprint.trim_end_matches('.').to_owned(),
        })
    }

    pub fn unknown(&self, target: &str) -> Problem {
        Problem::new(
            format!("cannot work on {target} over SSH"),
            format!("the host key of {self} is not known"),
            format!(
                "{} Then run this on a terminal, or add the key to known_hosts. To trust new keys \
                 unseen, give --accept-new-host-keys.",
                self.how_to_compare()
            ),
        )
    }

    fn how_to_compare(&self) -> String {
        format!(
            "Compare the fingerprint with what `ssh-keygen -lf /etc/ssh/ssh_host_{}_key.pub` prints on that machine.",
            self.algorithm.to_lowercase()
        )
    }

    async fn ask(&self, prompt: &dyn Prompt) -> bool {
        let Self { host, algorithm, fingerprint } = self;
        let mut question = format!(
            "The host key of {host} is not known. Its {algorithm} fingerprint is\n  {fingerprint}\n\
             Trust it, and add it to known_hosts? [yes/no/fingerprint] "
        );
        while let Some(answer) = prompt.ask(&question).await {
            if let Some(is_accepted) = self.interpret(&answer) {
                return is_accepted;
            }
            question = "Type yes, no, or the fingerprint that you expect: ".into();
        }
        false
    }

    /// `None` for an answer that says neither.
    fn interpret(&self, answer: &str) -> Option<bool> {
        let answer = answer.trim();
        match answer.to_lowercase().as_str() {
            "yes" | "y" => Some(true),
            "no" | "n" | "" => Some(false),
            other if other.contains(':') => Some(answer == self.fingerprint),
            _ => None,
        }
    }
}

/// Asks the user about unknown host keys.
pub struct HostKeyPrompt<'a> {
    frontend: &'a dyn Frontend,
    /// What the user has answered so far. Whoever holds the lock may ask, so hosts that are reached
    /// in parallel ask one after the other, and only once about a jump host that they share.
    answers: Mutex<BTreeMap<HostKey, bool>>,
}

impl<'a> HostKeyPrompt<'a> {
    pub fn new(frontend: &'a dyn Frontend) -> Self {
        Self { frontend, answers: Mutex::default() }
    }

    /// Succeeds if the user accepts the key. `target` is the machine to be reached.
    pub async fn confirm(&self, key: &HostKey, target: &str) -> Result<()> {
        let mut answers = self.answers.lock().await;
        if !answers.contains_key(key) {
            let prompt = self.frontend.prompt().ok_or_else(|| key.unknown(target))?;
            answers.insert(key.clone(), key.ask(&*prompt).await);
        }
        if answers[key] {
            return Ok(());
        }
        Err(Problem::new(
            format!("cannot work on {target} over SSH"),
            format!("you did not accept the host key of {key}"),
            format!("Nothing was sent to it. {}", key.how_to_compare()),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROMPT: &str = "The authenticity of host '[rack-1]:2222 ([192.0.2.7]:2222)' can't be established.\n\
        ED25519 key fingerprint is SHA256:aB+c/9.\nThis key is not known by any other names.\n\
        Are you sure you want to continue connecting (yes/no/[fingerprint])? ";

    #[test]
    fn the_key_is_read_from_each_form_of_the_prompt() {
        for prompt in [
            PROMPT.to_owned(),
            PROMPT.replace("[192.0.2.7]:2222", "<no hostip for proxy command>"),
            PROMPT.replace("is SHA256:aB+c/9.", "is: SHA256:aB+c/9"),
        ] {
            let key = HostKey::from_prompt(&prompt).unwrap();
            assert_eq!(key.to_string(), "[rack-1]:2222 (ED25519 SHA256:aB+c/9)");
        }
    }

    #[test]
    fn no_other_prompt_is_about_a_new_host() {
        let other_type = "established\nbut keys of different type are already known for this host.";
        for prompt in [
            "root@rack-1's password: ".to_owned(),
            "Enter passphrase for key '/home/me/key': ".to_owned(),
            format!("(me@jump) {PROMPT}"),
            PROMPT.replace("established.", other_type),
        ] {
            assert_eq!(HostKey::from_prompt(&prompt), None, "{prompt}");
        }
    }

    #[test]
    fn only_yes_or_the_very_fingerprint_accepts() {
        let key = HostKey::from_prompt(PROMPT).unwrap();
        for (answer, meaning) in [
            ("yes\n", Some(true)),
            (" SHA256:aB+c/9\n", Some(true)),
            ("SHA256:ab+c/9\n", Some(false)),
            ("No\n", Some(false)),
            ("\n", Some(false)),
            ("maybe\n", None),
        ] {
            assert_eq!(key.interpret(answer), meaning, "{answer}");
        }
    }
}
