//! The SSM activations that an administrator makes for new nodes.

use std::time::Duration;

use aws_sdk_ssm::types::Tag;
use aws_smithy_types::DateTime;
use backon::{ConstantBuilder, Retryable};
use jiff::Timestamp;
use model::Secret;
use net::Http;

use crate::retry::retrying;
use crate::transport::{malformed, unreadable};
use crate::{Credentials, Error, sdk};

pub const MAX_LIFE: Duration = Duration::from_secs(30 * 86_400);
/// A new role takes some seconds to reach SSM.
const WHILE_ROLE_SPREADS: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_secs(2)).with_max_times(30);

pub struct Activations<'a> {
    pub http: &'a Http,
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

pub struct NewActivation<'a> {
    /// Its name, with its path.
    pub role: &'a str,
    /// The nodes' role lets an instance deregister itself only if it has this as a tag.
    pub cluster_arn: &'a str,
    pub instance_name: Option<&'a str>,
    pub description: &'a str,
    pub registrations: u16,
    pub expires: Timestamp,
}

impl Activations<'_> {
    /// Gives the ID and the code. A reply that is lost leaves an activation whose code nobody has.
    pub async fn create(&self, new: &NewActivation<'_>) -> Result<(String, Secret), Error> {
        const ACTION: &str = "ssm:CreateActivation";
        let tag = Tag::builder().key("EKSClusterARN").value(new.cluster_arn).build();
        let call = sdk::client!(aws_sdk_ssm, self.http, self.region, self.credentials)
            .create_activation()
            .iam_role(new.role)
            .tags(tag.map_err(malformed)?)
            .set_default_instance_name(new.instance_name.map(instance_name))
            .description(new.description)
            .registration_limit(new.registrations.into())
            .expiration_date(DateTime::from_secs(new.expires.as_second()));
        let attempt =
            || async { call.clone().send().await.map_err(|error| sdk::error(ACTION, &error)) };
        let reply = (|| retrying(attempt)).retry(WHILE_ROLE_SPREADS).when(lacks_role).await?;
        let made = reply.activation_id.zip(reply.activation_code.map(Secret::new));
        made.ok_or_else(|| unreadable(ACTION))
    }

    /// The instances that have registered with it stay. One that is gone already is no error.
    pub async fn delete(&self, id: &str) -> Result<(), Error> {
        let client = sdk::client!(aws_sdk_ssm, self.http, self.region, self.credentials);
        let attempt = || async {
            let reply = client.delete_activation().activation_id(id).send().await;
            reply.map(drop).map_err(|error| sdk::error("ssm:DeleteActivation", &error))
        };
        match retrying(attempt).await {
            Err(Error::Refused(refusal)) if refusal.code == "InvalidActivation" => Ok(()),
            result => result,
        }
    }
}

/// SSM has no code of its own for a role that it cannot assume.
fn lacks_role(error: &Error) -> bool {
    matches!(error, Error::Refused(refusal)
        if refusal.code == "ValidationException" && refusal.message.to_lowercase().contains("role"))
}

/// As much of a host's name as SSM takes.
fn instance_name(host: &str) -> String {
    let is_allowed = |c: &char| c.is_ascii_alphanumeric() || "_.:/=+-@".contains(*c);
    host.chars().filter(is_allowed).take(256).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Refusal;

    #[test]
    fn only_a_refusal_of_the_role_is_waited_out() {
        let waits =
            |code, message| lacks_role(&Error::Refused(Refusal::new("", 400, code, message)));
        assert!(waits("ValidationException", "Not existing role: arn:aws:iam::1:role/a"));
        assert!(!waits("ValidationException", "The expiration date is in the past"));
        assert!(!waits("AccessDeniedException", "not authorized to perform iam:PassRole"));
    }

    #[test]
    fn any_host_name_gives_an_instance_name() {
        assert_eq!(instance_name("rack-1.lan (old)\n"), "rack-1.lanold");
        assert_eq!(instance_name(&"a".repeat(300)).len(), 256);
    }
}
