//! Erases a used SSM activation code from a configuration.

use super::yaml::Node;
use super::{Activation, Credential, document, hybrid, rewrite};

/// Replaces the code. It has the form of a valid code, so the configuration stays valid.
pub(super) const REMOVED: &str = "removed-after-registration";
const ID: [&str; 4] = ["spec", "hybrid", "ssm", "activationId"];
const CODE: [&str; 4] = ["spec", "hybrid", "ssm", "activationCode"];

impl Activation {
    pub fn has_lost_its_code(&self) -> bool {
        matches!(&self.code, Credential::Given(code) if code.expose() == REMOVED)
    }
}

/// The text without its code, if it has one and `is_spent` says so of its activation's ID. Comments
/// and layout stay if the code appears literally in the text.
pub fn without_spent_code(bytes: &[u8], is_spent: impl Fn(&str) -> bool) -> Option<String> {
    let (mut root, others) = document::trees(bytes)?;
    let code = hybrid::activation_code(root.at(&CODE)?.text()?).ok()?;
    let id = root.at(&ID)?.text()?.trim().to_ascii_lowercase();
    if code.expose() == REMOVED || !is_spent(&id) {
        return None;
    }
    let replaced = crate::text::decode(bytes).replace(code.expose(), REMOVED);
    let has_worked = document::trees(replaced.as_bytes()).is_some_and(|(root, _)| {
        root.at(&CODE).and_then(Node::text).map(str::trim) == Some(REMOVED)
    });
    if has_worked {
        return Some(replaced);
    }
    *root.at_mut(&CODE)? = Node::added_text(REMOVED);
    Some(rewrite::documents([&root].into_iter().chain(&others)))
}
