//! `setup`.

use fleet::setup::{self, PrepareOptions, Run};

use crate::cli::Setup;
use crate::console::Console;
use crate::failure::Failure;

pub async fn run(arguments: Setup) -> Result<(), Failure> {
    let run = Run {
        frontend: &Console,
        yes: arguments.yes,
        dry_run: arguments.dry_run,
        checks_permissions: !arguments.skip_permission_check,
    };
    let location = arguments.cluster.choice().locate(&crate::platform::proxy()).await?;
    let location = location.expect("clap requires --cluster");
    if arguments.remove {
        return Ok(setup::remove(&location, &run).await?);
    }
    let options = PrepareOptions {
        wishes: arguments.eks.wishes(arguments.ranges),
        binaries: &super::binaries(arguments.binaries).load()?,
        prints_template: arguments.print_template,
    };
    Ok(setup::prepare(&location.open().await?, &options, &run).await?)
}
