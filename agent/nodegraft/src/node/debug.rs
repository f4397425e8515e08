//! `debug`.

use std::time::Duration;

use engine::linux::{self, Diagnosis};
use jiff::Timestamp;
use model::config::Overrides;
use model::health::{Check, Verdict};
use serde::Serialize;

use crate::cli::Debug;
use crate::failure::Failure;
use crate::output::{self, Format, Report};

pub async fn run(Debug { source, bundle, printing, .. }: Debug) -> Result<(), Failure> {
    host::accounts::require_root("debug")?;
    let config = match source.config_source {
        Some(_) => Some(super::config::load(&source, &Overrides::default(), false).await?),
        None => None,
    };
    let machine = super::this_machine(Duration::ZERO);
    let diagnosis = linux::diagnose(config, &machine).await;
    let Some(path) = bundle else { return print(&diagnosis?.checks, printing.output_format) };
    let diagnosis = match diagnosis {
        Ok(diagnosis) => diagnosis,
        Err(problem) => Diagnosis::without_checks(problem, &machine).await,
    };
    let default =
        || format!("nodegraft-debug-{}.tar.gz", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")).into();
    let path = path.unwrap_or_else(default);
    linux::support_bundle(&diagnosis, &path).await?;
    output::report(&Checks { checks: &diagnosis.checks }, printing.output_format)?;
    tracing::info!("wrote {}; read it before you share it", path.display());
    Ok(())
}

/// Fails if a check has.
pub fn print(checks: &[Check], format: Format) -> Result<(), Failure> {
    output::report(&Checks { checks }, format)?;
    if checks.iter().any(|check| check.result == Verdict::Fail) {
        Err(Failure::Reported)
    } else {
        Ok(())
    }
}

#[derive(Serialize)]
struct Checks<'a> {
    checks: &'a [Check],
}

impl Report for Checks<'_> {
    fn rows(&self) -> Vec<Vec<String>> {
        output::check_rows(self.checks)
    }
}
