//! `remove --node`: retires a machine that is dead or stolen. The Node goes last, so that a second
//! try finds all that the first one did.

use aws::ssm::{self, Instance};
use cluster::Node;
use cluster::node_names::LIST_NAMES;
use cluster::overlay_peers::{Lookup, Records};
use model::components::overlay;
use model::health::RETIRED;
use model::{Problem, Result, partition};
use net::{Http, ProxyConfig};

use crate::access::ClusterChoice;
use crate::frontend::Frontend;

pub struct RetireOptions<'a> {
    /// A Node's name, or its host name.
    pub name: &'a str,
    /// Its profile and region are also those of the node's SSM instance.
    pub cluster: ClusterChoice,
}

/// What there is to do about one name.
#[derive(Debug, PartialEq, Eq)]
struct Retirement {
    at_hub: AtHub,
    credential: NodeCredential,
    region: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum NodeCredential {
    Ssm,
    RolesAnywhere,
    /// From a bootstrap token.
    ClientCertificate,
}

fn refuse(name: &str, cause: &str, fix: &str) -> Problem {
    Problem::new(format!("cannot remove the node {name:?}"), cause, fix)
}

impl Retirement {
    fn plan(name: &str, node: Option<&Node>, record: Lookup, region: Option<&str>) -> Result<Self> {
        let has_overlay =
            node.is_some_and(|node| overlay::is_marked(&node.labels, &node.annotations));
        let at_hub = AtHub::of(record, has_overlay);
        let own_region = node.and_then(aws_region);
        if region.zip(own_region).is_some_and(|(given, own)| given != own) {
            return Err(refuse(name, "its Node names another AWS region", "Leave --region out."));
        }
        let region = region.or(own_region).filter(|region| partition::is_region(region));
        let provider =
            node.and_then(|node| node.labels.get("eks.amazonaws.com/hybrid-credential-provider"));
        let uses_ssm =
            ssm::is_instance_id(name) && provider.is_none_or(|provider| provider == "ssm");
        let credential = match node {
            Some(node) if own_region.is_none() && !is_ours(node) => {
                let fix = "Remove it with the tool that made it.";
                return Err(refuse(name, "it is not a hybrid node", fix));
            }
            _ if uses_ssm => NodeCredential::Ssm,
            Some(_) if own_region.is_none() => NodeCredential::ClientCertificate,
            _ => NodeCredential::RolesAnywhere,
        };
        if node.is_none() && at_hub == AtHub::Nothing && !(uses_ssm && region.is_some()) {
            let fix = if uses_ssm {
                "To deregister its SSM instance all the same, add --region."
            } else {
                LIST_NAMES
            };
            let cause = "the cluster has no such Node, and the overlay no such peer";
            return Err(refuse(name, cause, fix));
        }
        Ok(Self { at_hub, credential, region: region.map(Into::into) })
    }

    async fn revoke(&self, records: &Records, name: &str) -> Result<()> {
        let revoked = match self.at_hub {
            AtHub::Nothing => Ok(()),
            AtHub::Revoke => records.remove(name).await,
            AtHub::RecordsLost => Err(Problem::new(
                "the overlay's records are lost",
                "the node is in the overlay, and the cluster has no record of it",
                "Run `nodegraft hub manifest | kubectl apply -f -` and start a hub, unless the overlay is gone for good.",
            )),
        };
        revoked.map_err(|problem| {
            let flag = match (&self.region, self.credential) {
                (Some(region), NodeCredential::Ssm) => format!(" --region {region}"),
                _ => String::new(),
            };
            let fix =
                format!("{} Then run `nodegraft remove --node {name}{flag}` again.", problem.fix);
            problem.during(format!("the hub has not revoked {name}")).fixed_by(fix)
        })
    }
}

pub async fn retire(
    options: RetireOptions<'_>,
    proxy: &ProxyConfig,
    frontend: &dyn Frontend,
) -> Result<()> {
    let RetireOptions { name: given, cluster } = options;
    let eks = cluster.eks(proxy).await?;
    let (admin, region) = match &eks {
        Some(eks) => (eks.admin()?, Some(eks.session.region.as_str())),
        None => (cluster.admin(proxy).await?, cluster.region.as_deref()),
    };
    let name = &admin.resolve_name(given).await?;
    if !model::names::is_dns_name(name) {
        let cause = "that cannot be a Node's name, and no Node has that host name";
        return Err(refuse(name, cause, LIST_NAMES));
    }
    if name != given {
        frontend.print(&format!("{given} is the Node {name}."))?;
    }
    let records = Records::new(admin.client.clone());
    let node = admin.node(name).await?;
    let record = records.look_up(name).await?;
    let plan = Retirement::plan(name, node.as_ref(), record, region)?;
    let is_enrolled = plan.at_hub != AtHub::Nothing;

    // A Node's marks come from its kubelet, so no failure at the hub holds the rest up.
    let revoked = plan.revoke(&records, name).await;
    if is_enrolled && revoked.is_ok() {
        frontend.print(&format!(
            "Revoked {name} at the hub. No machine can join under that name until `nodegraft hub allow {name}`."
        ))?;
    }
    if plan.credential == NodeCredential::Ssm {
        let region = plan.region.as_deref();
        let region =
            region.ok_or_else(|| refuse(name, "its AWS region is not known", "Add --region."))?;
        if deregister(name, region, cluster.profile.as_deref(), proxy).await? {
            frontend.print(&format!(
                "Deregistered {name} from SSM. Delete its activation too if that has slots left."
            ))?;
            // Its credentials last a while longer, and the hub deletes a Node that they register.
            if !is_enrolled
                && record == Lookup::Unknown
                && let Err(problem) = records.remove(name).await
            {
                tracing::warn!("{}", problem.during("cannot tell the hub").one_line());
            }
        } else {
            frontend.print(&format!(
                "SSM in {region} does not know {name}. Either it is deregistered already, or these credentials \
                 are another account's and the machine can still authenticate. In that case run the command again \
                 with --region {region} and the right --profile."
            ))?;
        }
    }
    if node.is_some() {
        // A machine that still runs would otherwise repair its Node.
        admin.annotate(name, &[(RETIRED, Some("true".into()))]).await?;
        admin.delete(name).await?;
        frontend.print(&format!("Deleted the Node {name}."))?;
    }
    if !is_enrolled && plan.credential != NodeCredential::Ssm {
        frontend.print(
            "\nThe node has neither SSM nor the overlay to ask whether it was removed. If it is \
             offline now, it will register again for as long as its certificate works.",
        )?;
    }
    frontend.print(&advice(name, plan.credential))?;
    revoked
}

/// What there is to do at the hub.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum AtHub {
    Nothing,
    Revoke,
    RecordsLost,
}

impl AtHub {
    fn of(record: Lookup, has_overlay: bool) -> Self {
        match record {
            Lookup::Node => Self::Revoke,
            Lookup::Lost => Self::RecordsLost,
            // Its record may have been deleted, and it would only enrol again.
            Lookup::Unknown if has_overlay => Self::Revoke,
            Lookup::NoHub if has_overlay => Self::RecordsLost,
            Lookup::Unknown | Lookup::NoHub => Self::Nothing,
        }
    }
}

/// What is left for the user to do about the machine's credentials.
fn advice(name: &str, credential: NodeCredential) -> String {
    const CREDENTIALS_LAST: &str = "AWS credentials that the machine holds last until they expire.";
    match credential {
        NodeCredential::Ssm => CREDENTIALS_LAST.into(),
        NodeCredential::RolesAnywhere => format!(
            "\nIts certificate still works. Revoke the one with CN={name} at your CA, and give AWS the new list:\n\n  \
             aws rolesanywhere import-crl --name CRL_NAME --crl-data fileb://crl.pem --trust-anchor-arn ARN --enabled\n\n\
             Use update-crl if one is imported already.\n{CREDENTIALS_LAST}"
        ),
        NodeCredential::ClientCertificate => {
            "\nKubernetes cannot revoke its certificate. Until that expires, a thief can authenticate under \
             this name, so keep the name unused. Revoke its bootstrap token with `kubeadm token delete`."
                .into()
        }
    }
}

fn aws_region(node: &Node) -> Option<&str> {
    node.provider_id.strip_prefix("eks-hybrid:///")?.split('/').next()
}

/// Its provider ID may be one that its owner has set.
fn is_ours(node: &Node) -> bool {
    node.provider_id.starts_with("nodegraft://") || node.condition.is_some()
}

async fn deregister(
    id: &str,
    region: &str,
    profile: Option<&str>,
    proxy: &ProxyConfig,
) -> Result<bool> {
    let http = Http::public(proxy)?;
    let instance = Instance { http: &http, region, id };
    let attempt = async {
        let credentials = aws::workstation::credentials(&http, region, profile).await?;
        instance.deregister(&credentials).await.map_err(|error| match error {
            aws::Error::Refused(_) => Problem::from(error)
                .fixed_by("Use credentials that may call ssm:DeregisterManagedInstance."),
            aws::Error::Failed(problem) => problem,
        })
    };
    attempt.await.map_err(|problem| {
        let fix = format!(
            "{} Or run `{}`, then `kubectl delete node {id}`.",
            problem.fix,
            instance.deregister_command()
        );
        problem.during(format!("cannot deregister {id} from SSM")).fixed_by(fix)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const IN_OREGON: &str = "eks-hybrid:///us-west-2/prod/name";

    fn plan(name: &str, provider_id: Option<&str>, region: Option<&str>) -> Result<Retirement> {
        let node = provider_id.map(|id| {
            let node: k8s_openapi::api::core::v1::Node =
                serde_json::from_value(json!({"spec": {"providerID": id}})).unwrap();
            Node::from(node)
        });
        Retirement::plan(name, node.as_ref(), Lookup::NoHub, region)
    }

    #[test]
    fn the_node_says_which_credential_the_machine_has() {
        for (name, provider_id, credential) in [
            ("mi-1", IN_OREGON, NodeCredential::Ssm),
            ("rack-1", IN_OREGON, NodeCredential::RolesAnywhere),
            ("rack-1", "nodegraft://rack-1", NodeCredential::ClientCertificate),
        ] {
            assert_eq!(plan(name, Some(provider_id), None).unwrap().credential, credential);
        }
    }

    #[test]
    fn another_tools_node_and_an_unknown_name_are_refused() {
        let foreign = plan("mi-1", Some("aws:///us-west-2a/i-1"), None);
        assert_eq!(foreign.unwrap_err().cause, "it is not a hybrid node");
        assert_eq!(plan("rack-1", None, Some("us-west-2")).unwrap_err().fix, LIST_NAMES);
    }

    #[test]
    fn the_region_is_the_nodes_and_is_needed_without_one() {
        let region = |provider_id, given| plan("mi-1", provider_id, given).ok()?.region;
        assert_eq!(region(Some(IN_OREGON), None).as_deref(), Some("us-west-2"));
        assert_eq!(region(None, Some("eu-west-1")).as_deref(), Some("eu-west-1"));
        assert!(plan("mi-1", Some(IN_OREGON), Some("eu-west-1")).is_err());
        assert!(plan("mi-1", None, None).unwrap_err().fix.contains("--region"));
    }

    #[test]
    fn an_overlay_node_is_revoked_or_reported_as_not_revoked() {
        assert_eq!(AtHub::of(Lookup::Node, false), AtHub::Revoke);
        assert_eq!(AtHub::of(Lookup::Unknown, true), AtHub::Revoke);
        assert_eq!(AtHub::of(Lookup::Lost, false), AtHub::RecordsLost);
        assert_eq!(AtHub::of(Lookup::NoHub, true), AtHub::RecordsLost);
        assert_eq!(AtHub::of(Lookup::NoHub, false), AtHub::Nothing);
        assert_eq!(AtHub::of(Lookup::Unknown, false), AtHub::Nothing);
    }
}
