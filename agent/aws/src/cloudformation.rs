//! CloudFormation's stacks.

use std::collections::BTreeMap;

use model::Problem;
use net::Http;

use crate::query::{Query, Xml, items, text};
use crate::signing::Scope;
use crate::{Credentials, Error};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stack {
    /// Unlike the name, it still finds the stack after its deletion.
    pub id: String,
    /// Such as `UPDATE_COMPLETE`.
    pub status: String,
    pub outputs: BTreeMap<String, String>,
}

impl Stack {
    pub fn is_in_progress(&self) -> bool {
        self.status.ends_with("_IN_PROGRESS") && self.status != "REVIEW_IN_PROGRESS"
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StackEvent {
    pub id: String,
    /// The logical ID.
    pub resource: String,
    pub status: String,
    pub reason: Option<String>,
}

pub struct CloudFormation<'a> {
    pub http: &'a Http,
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

fn stack(reply: Xml<'_, '_>) -> Option<Stack> {
    let stack = items(reply, "Stacks").next()?;
    let output = |item| Some((text(item, "OutputKey")?.into(), text(item, "OutputValue")?.into()));
    Some(Stack {
        id: text(stack, "StackId")?.into(),
        status: text(stack, "StackStatus")?.into(),
        outputs: items(stack, "Outputs").filter_map(output).collect(),
    })
}

fn event(item: Xml<'_, '_>) -> Option<StackEvent> {
    Some(StackEvent {
        id: text(item, "EventId")?.into(),
        resource: text(item, "LogicalResourceId").unwrap_or_default().into(),
        status: text(item, "ResourceStatus").unwrap_or_default().into(),
        reason: text(item, "ResourceStatusReason").map(Into::into),
    })
}

/// CloudFormation has one code for all that is wrong with a request, so the words must tell.
fn says(error: &Error, words: &str) -> bool {
    matches!(error, Error::Refused(refusal)
        if refusal.code == "ValidationError" && refusal.message.contains(words))
}

impl CloudFormation<'_> {
    fn query(&self) -> Result<Query<'_>, Problem> {
        Ok(Query {
            http: self.http,
            credentials: self.credentials,
            host: crate::endpoint::host("cloudformation", self.region)?,
            scope: Scope { service: "cloudformation", region: self.region },
            version: "2010-05-15",
        })
    }

    /// `name` may be an ID, here and in the other calls.
    pub async fn stack(&self, name: &str) -> Result<Option<Stack>, Error> {
        let named = [("StackName", name)];
        match self.query()?.call("cloudformation:DescribeStacks", &named, stack).await {
            Err(error) if says(&error, "does not exist") => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn template(&self, name: &str) -> Result<String, Error> {
        let read = |reply: Xml<'_, '_>| Some(text(reply, "TemplateBody")?.to_owned());
        self.query()?.call("cloudformation:GetTemplate", &[("StackName", name)], read).await
    }

    /// The latest page, with the newest first.
    pub async fn events(&self, name: &str) -> Result<Vec<StackEvent>, Error> {
        let read = |reply: Xml<'_, '_>| items(reply, "StackEvents").map(event).collect();
        self.query()?.call("cloudformation:DescribeStackEvents", &[("StackName", name)], read).await
    }

    /// Gives the new stack's ID.
    pub async fn create(&self, name: &str, template: &str) -> Result<String, Error> {
        self.submit("cloudformation:CreateStack", name, template).await
    }

    /// Says whether the template changes anything.
    pub async fn update(&self, name: &str, template: &str) -> Result<bool, Error> {
        match self.submit("cloudformation:UpdateStack", name, template).await {
            Err(error) if says(&error, "No updates are to be performed") => Ok(false),
            started => started.map(|_| true),
        }
    }

    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.query()?.call("cloudformation:DeleteStack", &[("StackName", name)], |_| Some(())).await
    }

    async fn submit(
        &self,
        action: &'static str,
        name: &str,
        template: &str,
    ) -> Result<String, Error> {
        // With it, a request that is sent again after a lost reply is not a second one.
        let token = format!("nodegraft-{}", uuid::Uuid::new_v4());
        let parameters = [
            ("StackName", name),
            ("TemplateBody", template),
            ("Capabilities.member.1", "CAPABILITY_IAM"),
            ("ClientRequestToken", &token),
        ];
        let read = |reply: Xml<'_, '_>| Some(text(reply, "StackId")?.to_owned());
        self.query()?.call(action, &parameters, read).await
    }
}
