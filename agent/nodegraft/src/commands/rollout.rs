//! `upgrade --selector` and `--node`.

use std::num::NonZeroUsize;

use fleet::rollout::{self, RolloutOptions, Selection, UpgradeReport};
use model::VersionRequest;
use model::rollout::{Action, RolloutRequest};

use crate::cli::Upgrade;
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, row};

pub async fn run(
    version: VersionRequest,
    selection: Selection<'_>,
    arguments: &Upgrade,
) -> Result<(), Failure> {
    let admin = arguments.rollout.cluster.choice().admin(&crate::platform::proxy()).await?;
    let options = RolloutOptions {
        selection,
        request: RolloutRequest {
            id: None,
            action: Action::Upgrade(version),
            expires: None,
            timeout: arguments.timeout,
            may_delete: arguments.deletions.allowed(),
            dry_run: arguments.dry_run,
        },
        max_unavailable: arguments.rollout.max_unavailable.unwrap_or(NonZeroUsize::MIN),
        ready_timeout: model::rollout::READY_TIMEOUT,
    };
    let report = rollout::run(&admin, &options).await?;
    output::report(&report, arguments.printing.output_format)?;
    Ok(report.verdict(arguments.dry_run)?)
}

impl Report for UpgradeReport {
    fn rows(&self) -> Vec<Vec<String>> {
        let nodes = self.nodes.iter().map(|node| {
            row([&node.name, &or_dash(node.from), &or_dash(node.to), &node.result, &node.message])
        });
        [row([&"NODE", &"FROM", &"TO", &"RESULT", &"MESSAGE"])].into_iter().chain(nodes).collect()
    }
}
