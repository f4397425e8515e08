//! What the commands need of a user interface.

use futures::future::LocalBoxFuture;
use model::{Problem, Result};

pub trait Frontend {
    /// Prints a line of the command's result.
    fn print(&self, line: &str) -> Result<()>;

    fn status_line(&self, host: &str) -> Box<dyn StatusLine>;

    /// `None` if there is nobody to ask.
    fn prompt(&self) -> Option<Box<dyn Prompt>>;
}

/// Shows what is happening on one host.
pub trait StatusLine {
    fn set(&self, status: &str);

    /// For a line of the host's own log.
    fn relay(&self, line: &str);
}

/// The user's attention, until it is dropped.
pub trait Prompt {
    /// The line that the user types, or `None` at the end of the input.
    fn ask<'a>(&'a self, question: &'a str) -> LocalBoxFuture<'a, Option<String>>;
}

/// Asks for a yes or a no. Anything but a yes is a no.
pub async fn confirm(frontend: &dyn Frontend, question: &str) -> Result<bool> {
    let prompt = frontend.prompt().ok_or_else(|| {
        Problem::new(
            "nothing has been changed",
            "there is no terminal on which to ask",
            "Add --yes to go ahead with this plan.",
        )
    })?;
    let answer = prompt.ask(&format!("{question} [y/N] ")).await.unwrap_or_default();
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}
