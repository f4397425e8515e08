//! The `autonomy` block.

use std::time::Duration;

use super::reader::Field;
use crate::autonomy::Autonomy;
use crate::diagnostic::FieldError;

pub fn read(field: &Field<'_>) -> Option<Autonomy> {
    let section = field.section(&["enabled", "holdPodsFor"]);
    let hold_pods_for = section.get("holdPodsFor").optional(hold).unwrap_or(Autonomy::DEFAULT_HOLD);
    section.get("enabled").boolean().then_some(Autonomy { hold_pods_for })
}

fn hold(text: &str) -> Result<Duration, FieldError> {
    let allowed = Duration::from_secs(1)..=Autonomy::LONGEST_HOLD;
    // humantime takes "30M" for months.
    let hold = humantime::parse_duration(&text.to_lowercase()).ok();
    hold.filter(|hold| allowed.contains(hold)).ok_or_else(|| {
        FieldError::new(
            format!("{text:?} is not a length of time up to a year"),
            "Write it with a unit, like 90m, 24h or 7d.",
        )
    })
}
