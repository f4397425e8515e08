//! IAM: who the caller is, and what its policies allow.

use model::{Problem, partition};
use net::Http;

use crate::query::{Query, Xml, child, items, numbered, text};
use crate::signing::Scope;
use crate::sts::Caller;
use crate::{Credentials, Error, endpoint};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    Denied,
    /// It may depend on a condition that only the real request can meet.
    Conditional,
}

pub struct Iam<'a> {
    pub http: &'a Http,
    /// Any region of the partition.
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

/// IAM has one host in each partition. Gives it, and the region to sign for.
fn home(region: &str) -> (String, &str) {
    let signed_for = match partition::name(region) {
        "aws" => return ("iam.amazonaws.com".into(), "us-east-1"),
        "aws-us-gov" => return ("iam.us-gov.amazonaws.com".into(), "us-gov-west-1"),
        "aws-cn" => "cn-north-1",
        "aws-iso" => "us-iso-east-1",
        "aws-iso-b" => "us-isob-east-1",
        "aws-iso-f" => "us-isof-south-1",
        _ => region,
    };
    (partition::service_host("iam", signed_for), signed_for)
}

fn decision(result: Xml<'_, '_>) -> Option<(String, Decision)> {
    let mut lacking = result.descendants().filter(|node| node.has_tag_name("MissingContextValues"));
    // The simulator does not report the keys that a service control policy lacks.
    let organization = child(result, "OrganizationsDecisionDetail");
    let by_organization = organization.and_then(|detail| text(detail, "AllowedByOrganizations"));
    let decision = match text(result, "EvalDecision")? {
        "allowed" => Decision::Allowed,
        _ if by_organization == Some("false") => Decision::Conditional,
        _ if lacking.any(|keys| keys.first_element_child().is_some()) => Decision::Conditional,
        _ => Decision::Denied,
    };
    Some((text(result, "EvalActionName")?.into(), decision))
}

impl Iam<'_> {
    fn query(&self) -> Result<Query<'_>, Problem> {
        let (host, region) = home(self.region);
        Ok(Query {
            http: self.http,
            credentials: self.credentials,
            host: endpoint::named("iam")?.unwrap_or(host),
            scope: Scope { service: "iam", region },
            version: "2010-05-08",
        })
    }

    /// The ARN of the caller's role, with the path that STS leaves out, or else the caller's own.
    pub async fn principal(&self, caller: &Caller) -> Result<String, Error> {
        if !caller.arn.contains(":assumed-role/") {
            return Ok(caller.arn.clone());
        }
        let role = caller.role_arn();
        let name = role.rsplit('/').next().unwrap_or_default();
        let read = |reply: Xml<'_, '_>| Some(text(child(reply, "Role")?, "Arn")?.to_owned());
        self.query()?.call("iam:GetRole", &[("RoleName", name)], read).await
    }

    /// What the principal's policies say of each action on the resource, in this region.
    pub async fn simulate(
        &self,
        principal: &str,
        actions: &[&str],
        resource: &str,
    ) -> Result<Vec<(String, Decision)>, Error> {
        let fixed = [
            ("PolicySourceArn", principal),
            ("ResourceArns.member.1", resource),
            ("ContextEntries.member.1.ContextKeyName", "aws:RequestedRegion"),
            ("ContextEntries.member.1.ContextKeyType", "string"),
            ("ContextEntries.member.1.ContextKeyValues.member.1", self.region),
        ];
        let mut parameters = numbered("ActionNames.member", actions);
        parameters.extend(fixed.map(|(key, value)| (key.into(), value.into())));
        let read = |reply: Xml<'_, '_>| items(reply, "EvaluationResults").map(decision).collect();
        let query = self.query()?;
        query.list("iam:SimulatePrincipalPolicy", &parameters, ("Marker", "Marker"), read).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_its_own_iam() {
        assert_eq!(home("eu-west-1"), ("iam.amazonaws.com".into(), "us-east-1"));
        assert_eq!(home("us-gov-east-1"), ("iam.us-gov.amazonaws.com".into(), "us-gov-west-1"));
        assert_eq!(
            home("cn-northwest-1"),
            ("iam.cn-north-1.amazonaws.com.cn".into(), "cn-north-1")
        );
    }

    #[test]
    fn a_denial_for_want_of_a_condition_key_decides_nothing() {
        let judged = |verdict: &str, keys: &str| {
            let xml = format!(
                "<member><EvalActionName>a:B</EvalActionName><EvalDecision>{verdict}</EvalDecision>\
                 <MissingContextValues>{keys}</MissingContextValues></member>"
            );
            decision(roxmltree::Document::parse(&xml).unwrap().root_element()).unwrap().1
        };
        let key = "<member>aws:SourceIp</member>";
        assert_eq!(judged("allowed", key), Decision::Allowed);
        assert_eq!(judged("implicitDeny", key), Decision::Conditional);
        assert_eq!(judged("explicitDeny", ""), Decision::Denied);
        let by_organization = "<member><EvalActionName>a:B</EvalActionName><EvalDecision>explicitDeny</EvalDecision>\
            <OrganizationsDecisionDetail><AllowedByOrganizations>false</AllowedByOrganizations>\
            </OrganizationsDecisionDetail></member>";
        let document = roxmltree::Document::parse(by_organization).unwrap();
        assert_eq!(decision(document.root_element()).unwrap().1, Decision::Conditional);
    }
}
