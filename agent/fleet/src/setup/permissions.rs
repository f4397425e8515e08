//! The least IAM policy of a workstation, and whether the caller has it.

use aws::iam::{Decision, Iam};
use aws::workstation::Session;
use futures::future::try_join_all;
use model::{Problem, Result, partition};

use crate::access::{account_of, explain};

const SAMPLE_ID: &str = "00000000-0000-0000-0000-000000000000";

/// What a statement is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Every `setup`, with its rollback and its removal.
    Setup,
    Hubs,
    Addons,
    GrantAdmin,
    /// `add`, `cloud-init` and `remove`.
    Nodes,
}

struct Statement {
    id: &'static str,
    purpose: Purpose,
    actions: &'static str,
    /// `{here}` is the region and the account.
    resource: &'static str,
}

const fn allow(
    id: &'static str,
    purpose: Purpose,
    resource: &'static str,
    actions: &'static str,
) -> Statement {
    Statement { id, purpose, actions, resource }
}

/// CloudFormation acts with the caller's permissions, so its calls are among these. It shortens
/// the stack's name in the names that it makes up.
const POLICY: [Statement; 17] = {
    use Purpose::{Addons, GrantAdmin, Hubs, Nodes, Setup};
    [
        allow(
            "Look",
            Setup,
            "*",
            "ec2:DescribeRouteTables ec2:DescribeSecurityGroupRules ec2:DescribeSecurityGroups \
             ec2:DescribeSubnets ec2:DescribeVpcs \
             ec2:GetManagedPrefixListEntries iam:GetRole iam:SimulatePrincipalPolicy ssm:DeleteActivation \
             ssm:DescribeActivations ssm:DescribeInstanceInformation",
        ),
        allow(
            "Stack",
            Setup,
            "cloudformation:{here}:stack/{stack}/*",
            "cloudformation:CreateStack cloudformation:DeleteStack cloudformation:DescribeStackEvents \
             cloudformation:DescribeStacks cloudformation:GetTemplate cloudformation:UpdateStack",
        ),
        allow(
            "Cluster",
            Setup,
            "eks:{here}:cluster/{cluster}",
            "eks:CreateAccessEntry eks:DescribeCluster eks:DescribeUpdate eks:ListAccessEntries eks:TagResource \
             eks:UpdateClusterConfig",
        ),
        allow(
            "AccessEntries",
            Setup,
            "eks:{here}:access-entry/{cluster}/*",
            "eks:DeleteAccessEntry eks:DescribeAccessEntry eks:ListAssociatedAccessPolicies eks:TagResource",
        ),
        allow(
            "Roles",
            Setup,
            "iam::{account}:role/nodegraft-*",
            "iam:AttachRolePolicy iam:CreateRole iam:DeleteRole iam:DeleteRolePolicy iam:DetachRolePolicy \
             iam:GetRolePolicy iam:ListAttachedRolePolicies iam:ListRolePolicies iam:PassRole iam:PutRolePolicy",
        ),
        allow(
            "Bucket",
            Setup,
            "s3:::nodegraft-*",
            "s3:CreateBucket s3:DeleteBucket s3:GetBucketAcl s3:ListBucket s3:PutBucketPublicAccessBlock \
             s3:PutBucketTagging",
        ),
        allow("Binaries", Setup, "s3:::nodegraft-*/*", "s3:DeleteObject s3:GetObject s3:PutObject"),
        allow(
            "Rules",
            Setup,
            "ec2:{here}:security-group/*",
            "ec2:AuthorizeSecurityGroupIngress ec2:RevokeSecurityGroupIngress",
        ),
        allow(
            "HubImage",
            Hubs,
            "ssm:{region}::parameter/aws/service/ami-amazon-linux-latest/*",
            "ssm:GetParameter",
        ),
        allow(
            "HubProfile",
            Hubs,
            "iam::{account}:instance-profile/nodegraft-*",
            "iam:AddRoleToInstanceProfile iam:CreateInstanceProfile iam:DeleteInstanceProfile \
             iam:GetInstanceProfile iam:RemoveRoleFromInstanceProfile",
        ),
        allow(
            "HubNetwork",
            Hubs,
            "*",
            "ec2:AllocateAddress ec2:AssociateAddress ec2:CreateNetworkInterface ec2:CreateSecurityGroup \
             ec2:CreateTags ec2:DeleteNetworkInterface ec2:DeleteSecurityGroup ec2:DescribeAddresses \
             ec2:DescribeNetworkInterfaces ec2:DisassociateAddress \
             ec2:ModifyNetworkInterfaceAttribute ec2:ReleaseAddress",
        ),
        allow(
            "HubInstances",
            Hubs,
            "*",
            "ec2:DescribeIamInstanceProfileAssociations ec2:DescribeImages ec2:DescribeInstanceAttribute \
             ec2:DescribeInstanceCreditSpecifications ec2:DescribeInstanceTypeOfferings ec2:DescribeInstances \
             ec2:DescribeKeyPairs ec2:DescribeLaunchTemplates ec2:DescribeVolumes ec2:ModifyInstanceAttribute \
             ec2:RunInstances ec2:TerminateInstances ssm:DescribeAssociation ssm:ListAssociations",
        ),
        allow("HubRoutes", Hubs, "ec2:{here}:route-table/*", "ec2:DeleteRoute"),
        allow("Addons", Addons, "eks:{here}:cluster/{cluster}", "eks:CreateAddon"),
        allow(
            "GrantAdmin",
            GrantAdmin,
            "eks:{here}:access-entry/{cluster}/*",
            "eks:AssociateAccessPolicy eks:DisassociateAccessPolicy",
        ),
        allow("AddNodes", Nodes, "*", "ssm:AddTagsToResource ssm:CreateActivation"),
        allow(
            "RemoveNodes",
            Nodes,
            "ssm:{here}:managed-instance/*",
            "ssm:DeregisterManagedInstance",
        ),
    ]
};

/// What the policy's ARNs are made of.
pub struct Scope<'a> {
    pub region: &'a str,
    pub cluster: &'a str,
}

impl Statement {
    fn resource(&self, Scope { region, cluster }: &Scope<'_>, account: &str) -> String {
        if self.resource == "*" {
            return self.resource.into();
        }
        let rest = (self.resource.replace("{here}", "{region}:{account}"))
            .replace("{region}", region)
            .replace("{account}", account)
            .replace("{cluster}", cluster)
            .replace("{stack}", &super::stack::name(cluster));
        format!("arn:{}:{rest}", partition::name(region))
    }

    /// One resource that it covers. The simulator denies an action on an ARN that lacks the form of
    /// the action's resource type.
    fn sample(&self, scope: &Scope<'_>, account: &str) -> String {
        let name = match self.resource {
            "*" => return "*".into(),
            pattern if pattern.contains(":access-entry/") => {
                format!("role/{account}/sample/{SAMPLE_ID}")
            }
            pattern if pattern.contains(":stack/") => SAMPLE_ID.into(),
            _ => "sample".into(),
        };
        self.resource(scope, account).replace('*', &name)
    }
}

/// Who runs the command, and what IAM denies them.
pub struct Caller {
    pub principal: String,
    denied: Vec<Denied>,
}

struct Denied {
    statement: &'static Statement,
    actions: Vec<String>,
    /// Those of which the simulator cannot tell.
    doubtful: Vec<String>,
}

impl Caller {
    /// Without `asks_iam` nothing counts as denied, and a role's ARN may lack its path.
    pub async fn identify(session: &Session, scope: &Scope<'_>, asks_iam: bool) -> Result<Self> {
        let Session { http, region, .. } = session;
        let credentials = &session.credentials().await?;
        let caller = aws::sts::caller(http, region, credentials).await.map_err(explain)?;
        let iam = Iam { http, region, credentials };
        let cannot_ask = |error| {
            let problem = explain(error).during("cannot check your permissions");
            let fix = format!("{} Or add --skip-permission-check.", problem.fix);
            problem.fixed_by(fix)
        };
        let principal = match iam.principal(&caller).await {
            Err(_) if !asks_iam => caller.role_arn(),
            found => found.map_err(cannot_ask)?,
        };
        // The root user has no policy.
        if !asks_iam || principal.ends_with(":root") {
            return Ok(Self { principal, denied: Vec::new() });
        }
        let account = account_of(&principal);
        let simulate = async |statement: &'static Statement| {
            let sample = statement.sample(scope, account);
            let actions = Vec::from_iter(statement.actions.split_whitespace());
            let decisions = iam.simulate(&principal, &actions, &sample).await?;
            let with = |verdict| {
                let such = decisions.iter().filter(|(_, said)| *said == verdict);
                such.map(|(action, _)| action.clone()).collect()
            };
            Ok(Denied {
                statement,
                actions: with(Decision::Denied),
                doubtful: with(Decision::Conditional),
            })
        };
        let own = POLICY.iter().filter(|statement| statement.purpose != Purpose::Nodes);
        let denied = try_join_all(own.map(simulate)).await.map_err(cannot_ask)?;
        Ok(Self { principal, denied })
    }

    pub fn require(&self, purposes: &[Purpose]) -> Result<()> {
        let needed =
            self.denied.iter().filter(|denied| purposes.contains(&denied.statement.purpose));
        let doubtful = Vec::from_iter(needed.clone().flat_map(|denied| denied.doubtful.clone()));
        if !doubtful.is_empty() {
            tracing::warn!(
                "IAM's simulator denies {}, by a condition or a service control policy that it may misjudge",
                doubtful.join(", ")
            );
        }
        let lacking = needed.filter(|denied| !denied.actions.is_empty());
        let listed = Vec::from_iter(
            lacking
                .map(|denied| format!("{} ({})", denied.actions.join(", "), denied.statement.id)),
        );
        if listed.is_empty() {
            return Ok(());
        }
        Err(Problem::new(
            format!("{} lacks permissions, so nothing has been changed", self.principal),
            format!("IAM denies {}", listed.join("; ")),
            "Allow them as the statements of those names in docs/iam-policy.json do. \
             If IAM's simulator misjudges your policies, add --skip-permission-check.",
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_manual_has_the_policy_that_is_checked() {
        let scope = Scope { region: "us-west-2", cluster: "prod" };
        let statements = POLICY.each_ref().map(|statement| {
            json!({
                "Sid": statement.id,
                "Effect": "Allow",
                "Action": Vec::from_iter(statement.actions.split_whitespace()),
                "Resource": statement.resource(&scope, "111122223333"),
            })
        });
        let manual: Value =
            serde_json::from_str(include_str!("../../../../docs/iam-policy.json")).unwrap();
        assert_eq!(manual, json!({"Version": "2012-10-17", "Statement": &statements[..]}));
    }
}
