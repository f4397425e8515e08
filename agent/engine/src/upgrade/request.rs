//! An upgrade that the cluster asks for, through an annotation of the Node.

use cluster::NodeClient;
use model::rollout::{PROGRESS, Progress, REQUEST, Request};
use model::runtime::Leeway;
use model::{Problem, Result};

use super::{Order, READY_TIMEOUT, Upgraded, begin, finish, phases, preview};
use crate::recall;
use crate::repair::notes;
use crate::session::Options;

/// The caller holds the driver lock.
pub async fn answer_request(options: &Options) -> Result<()> {
    let api = recall::saved_api()?;
    let Some(asked) = api.node().await?.and_then(|mut node| node.annotations.remove(REQUEST))
    else {
        return Ok(());
    };
    let answer = match Request::parse(&asked) {
        Ok(request) if request.dry_run => dry_run(request, options).await,
        request => match async { start(&api, request?, options).await }.await {
            Ok(None) => return finish(options).await.map(drop),
            Ok(Some(outcome)) => unchanged(&outcome),
            Err(problem) => {
                tracing::warn!("{}", problem.one_line());
                api.post(&phases::event(Err(&problem))).await?;
                Progress::annotation("failed", &problem.one_line())
            }
        },
    };
    api.annotate(&[(REQUEST, None), (PROGRESS, Some(answer))]).await
}

async fn dry_run(request: Request, options: &Options) -> String {
    match async { preview(&order(request)?, options).await }.await {
        Ok(planned) if planned.outcome.changed => {
            Progress::annotation("planned", &planned.summary())
        }
        Ok(planned) => unchanged(&planned.outcome),
        Err(problem) => Progress::annotation("failed", &problem.one_line()),
    }
}

async fn start(api: &NodeClient, request: Request, options: &Options) -> Result<Option<Upgraded>> {
    let order = order(request)?;
    tracing::info!("the cluster asks for Kubernetes {}", order.version);
    api.annotate(&[(PROGRESS, Some(Progress::annotation("downloading", "")))]).await?;
    begin(&order, true, options).await
}

fn unchanged(outcome: &Upgraded) -> String {
    Progress::annotation("unchanged", &format!("it is at {} already", outcome.to))
}

fn order(request: Request) -> Result<Order> {
    if let Some(until) = notes::paused_until() {
        return Err(Problem::new(
            "this node refuses the upgrade",
            format!("its repair is paused until {until}"),
            "Run `nodegraft repair --resume` on it.",
        ));
    }
    Ok(Order {
        version: request.version,
        config: None,
        cordon: true,
        evict: true,
        may_delete: request.may_delete,
        downgrade: false,
        manifest: None,
        containerd: Leeway::Any,
        timeout: request.timeout,
        ready_timeout: READY_TIMEOUT,
    })
}
