//! Creates, updates and deletes the stack, and follows its events meanwhile.

use std::time::Duration;

use aws::cloudformation::{Stack, StackEvent};
use aws::workstation::Session;
use model::{Problem, Result};
use serde_json::Value;
use tokio::time::sleep;

use super::progress::waiting_for;
use super::stack::{Deployed, api};
use super::stack_operation::StackOperation;
use crate::access::explain;
use crate::terminal::printable_line;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Deployer<'a> {
    pub session: &'a Session,
    pub name: String,
}

/// How an operation has ended.
struct Outcome {
    status: String,
    failure: Option<StackEvent>,
}

impl Deployer<'_> {
    /// The stack, once what an interrupted run has begun is over.
    pub async fn settled(&self) -> Result<Option<Deployed>> {
        match Deployed::read(self.session, &self.name).await? {
            Some(Deployed { stack, .. }) if stack.is_in_progress() => {
                tracing::info!("waiting for the stack {}, which is {}", self.name, stack.status);
                let operation =
                    StackOperation::under_way(&self.name, self.events(&stack.id).await?);
                self.follow(&stack.id, operation).await?;
                Deployed::read(self.session, &self.name).await
            }
            found => Ok(found),
        }
    }

    pub async fn create(&self, template: &Value) -> Result<Deployed> {
        tracing::info!("creating the stack {}", self.name);
        let credentials = self.session.credentials().await?;
        let id = api(self.session, &credentials).create(&self.name, &template.to_string()).await;
        let id = id.map_err(explain)?;
        self.check(
            self.follow(&id, StackOperation::after(&self.name, &[])).await?,
            "CREATE_COMPLETE",
        )?;
        self.read(&id).await
    }

    /// `purpose` is logged if there is anything to do.
    pub async fn update(
        &self,
        deployed: &mut Deployed,
        template: &Value,
        purpose: &str,
    ) -> Result<()> {
        // The new template is made from the old one, and would undo what another run has done since.
        if self.read(&deployed.stack.id).await?.template != deployed.template {
            return Err(Problem::new(
                format!("the stack {} has changed since this command read it", self.name),
                "somebody else is running `nodegraft setup`, or has just done so",
                "Run this command again once they have finished.",
            ));
        }
        if deployed.template == *template {
            return Ok(());
        }
        tracing::info!("{purpose}");
        let id = deployed.stack.id.clone();
        let operation = StackOperation::after(&self.name, &self.events(&id).await?);
        let credentials = self.session.credentials().await?;
        let has_begun = api(self.session, &credentials).update(&id, &template.to_string()).await;
        if has_begun.map_err(explain)? {
            let outcome = self.follow(&id, operation).await?;
            // A resource that cannot be deleted does not fail the update, and is left running.
            self.check(outcome, "UPDATE_COMPLETE")?;
        }
        *deployed = self.read(&id).await?;
        Ok(())
    }

    pub async fn delete(&self, stack: &Stack) -> Result<()> {
        tracing::info!("deleting the stack {}", self.name);
        let operation = StackOperation::after(&self.name, &self.events(&stack.id).await?);
        let credentials = self.session.credentials().await?;
        api(self.session, &credentials).delete(&stack.id).await.map_err(explain)?;
        self.check(self.follow(&stack.id, operation).await?, "DELETE_COMPLETE")
    }

    async fn read(&self, id: &str) -> Result<Deployed> {
        Deployed::read(self.session, id).await?.ok_or_else(|| self.vanished())
    }

    fn vanished(&self) -> Problem {
        let what = format!("the stack {} is gone", self.name);
        Problem::new(what, "somebody has deleted it meanwhile", "Run this command again.")
    }

    async fn events(&self, id: &str) -> Result<Vec<StackEvent>> {
        let credentials = self.session.credentials().await?;
        api(self.session, &credentials).events(id).await.map_err(explain)
    }

    /// CloudFormation has its own time limits, so this needs none.
    async fn follow(&self, id: &str, operation: StackOperation<'_>) -> Result<Outcome> {
        waiting_for("CloudFormation", self.log_events(id, operation)).await
    }

    async fn log_events(&self, id: &str, mut operation: StackOperation<'_>) -> Result<Outcome> {
        loop {
            sleep(POLL_INTERVAL).await;
            let credentials = self.session.credentials().await?;
            let api = api(self.session, &credentials);
            let stack = api.stack(id).await.map_err(explain)?;
            if stack.is_some() {
                for event in operation.take_in(api.events(id).await.map_err(explain)?) {
                    tracing::info!("  {} {}", event.resource, event.status);
                }
            }
            if operation.has_ended(stack.as_ref()) {
                let status = stack.ok_or_else(|| self.vanished())?.status;
                return Ok(Outcome { status, failure: operation.failure });
            }
        }
    }

    fn check(&self, Outcome { status, failure }: Outcome, success: &str) -> Result<()> {
        let cause = match failure {
            None if status == success => return Ok(()),
            None => "CloudFormation names no resource that has failed".into(),
            Some(event) => {
                let reason = printable_line(&event.reason.unwrap_or_default());
                format!("{} is {}: {reason}", event.resource, event.status)
            }
        };
        Err(Problem::new(
            format!("the stack {} has failed, and is {status}", self.name),
            cause,
            "Correct that, and run this command again.",
        ))
    }
}
