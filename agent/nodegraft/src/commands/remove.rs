//! `remove --node`. The Node goes last, so that a second try finds all that the first one did.

use aws::ssm::{self, Instance};
use cluster::admin::Admin;
use cluster::overlay_peers::{Lookup, Records};
use host::net::Http;
use model::health::RETIRED;
use model::recipes::overlay;
use model::{Problem, Result, config, partition};

use crate::cli::Remove;
use crate::failure::Failure;
use crate::output;

pub async fn run(
    Remove { node, login, profile, region, ssh, binaries, uninstall }: Remove,
) -> Result<(), Failure> {
    let Some(name) = node else { return super::hosts::remove(&ssh, &binaries, uninstall).await };
    let refuse = |cause: &str, fix: &str| {
        Problem::new(format!("cannot remove the node {name:?}"), cause, fix)
    };
    const LIST: &str = "`kubectl get nodes` lists the names.";
    if !config::is_dns_name(&name) {
        return Err(refuse("that cannot be a Node's name", LIST).into());
    }
    let admin = Admin::log_in(login.kubeconfig.as_deref(), login.context).await?;
    let records = Records::new(admin.client.clone());
    let node = admin.node(&name).await?;
    let known = records.look_up(&name).await?;
    let has_overlay =
        node.as_ref().is_some_and(|node| overlay::is_marked(&node.labels, &node.annotations));
    let at_hub = AtHub::of(known, has_overlay);
    let enrolled = at_hub != AtHub::Nothing;
    let provider = node
        .as_ref()
        .and_then(|node| node.labels.get("eks.amazonaws.com/hybrid-credential-provider"));
    let uses_ssm = ssm::is_instance_id(&name) && provider.is_none_or(|provider| provider == "ssm");
    let its_region = node
        .as_ref()
        .map(|node| node.provider_id.strip_prefix("eks-hybrid:///")?.split('/').next());
    if region.as_deref().zip(its_region.flatten()).is_some_and(|(given, own)| given != own) {
        return Err(refuse("its Node names another AWS region", "Leave --region out.").into());
    }
    let region =
        region.or(its_region.flatten().map(Into::into)).filter(|one| partition::is_region(one));
    let has_token = its_region == Some(None);
    if node.as_ref().is_some_and(|node| has_token && !is_ours(node)) {
        return Err(
            refuse("it is not a hybrid node", "Remove it with the tool that made it.").into()
        );
    }
    if node.is_none() && !enrolled && !(uses_ssm && region.is_some()) {
        let fix = if uses_ssm {
            "To deregister its SSM instance all the same, add --region."
        } else {
            LIST
        };
        return Err(
            refuse("the cluster has no such Node, and the overlay no such peer", fix).into()
        );
    }

    // A Node's marks are its kubelet's word, so no trouble with the hub holds the rest up.
    let revoked = match at_hub {
        AtHub::Nothing => Ok(()),
        AtHub::Revoke => records.remove(&name).await,
        AtHub::RecordsLost => Err(Problem::new(
            "the overlay's records are lost",
            "the node is in the overlay, and the cluster has no record of it",
            "Run `nodegraft hub manifest | kubectl apply -f -` and start a hub, unless the overlay is gone for good.",
        )),
    };
    let revoked = revoked.map_err(|problem| {
        let flag = match &region {
            Some(region) if uses_ssm => format!(" --region {region}"),
            _ => String::new(),
        };
        let fix = format!("{} Then run `nodegraft remove --node {name}{flag}` again.", problem.fix);
        problem.during(format!("the hub has not revoked {name}")).fixed_by(fix)
    });
    if enrolled && revoked.is_ok() {
        output::line(&format!(
            "Revoked {name} at the hub. No machine can join under that name until `nodegraft hub allow {name}`."
        ))?;
    }
    if uses_ssm {
        let region =
            region.ok_or_else(|| refuse("its AWS region is not known", "Add --region."))?;
        if deregister(&name, &region, profile.as_deref()).await? {
            output::line(&format!(
                "Deregistered {name} from SSM. Delete its activation too if that has slots left."
            ))?;
            // Its credentials last a while longer, and the hub deletes a Node that they register.
            if !enrolled
                && known == Lookup::Unknown
                && let Err(problem) = records.remove(&name).await
            {
                tracing::warn!("{}", problem.during("cannot tell the hub").one_line());
            }
        } else {
            output::line(&format!(
                "SSM in {region} does not know {name}. Either it is deregistered already, or these credentials \
                 are another account's and the machine can still log in. In that case run the command again with \
                 --region {region} and the right --profile."
            ))?;
        }
    }
    if node.is_some() {
        // A machine that still runs would otherwise repair its Node.
        admin.annotate(&name, &[(RETIRED, Some("true".into()))]).await?;
        admin.delete(&name).await?;
        output::line(&format!("Deleted the Node {name}."))?;
    }
    if !enrolled && !uses_ssm {
        output::line(
            "\nThe node has neither SSM nor the overlay to ask whether it was removed. If it is \
             offline now, it will register again for as long as its certificate works.",
        )?;
    }
    advise_on_credentials(&name, has_token, uses_ssm)?;
    Ok(revoked?)
}

/// What there is to do at the hub.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum AtHub {
    Nothing,
    Revoke,
    RecordsLost,
}

impl AtHub {
    fn of(known: Lookup, has_overlay: bool) -> Self {
        match known {
            Lookup::Node => Self::Revoke,
            Lookup::Lost => Self::RecordsLost,
            // Its record may have been deleted, and it would only enrol again.
            Lookup::Unknown if has_overlay => Self::Revoke,
            Lookup::NoHub if has_overlay => Self::RecordsLost,
            Lookup::Unknown | Lookup::NoHub => Self::Nothing,
        }
    }
}

fn advise_on_credentials(name: &str, has_token: bool, uses_ssm: bool) -> Result<(), Failure> {
    if has_token {
        return Ok(output::line(
            "\nKubernetes cannot revoke its certificate. Until that expires, a thief can log in under \
             this name, so keep the name unused. Revoke its bootstrap token with `kubeadm token delete`.",
        )?);
    }
    if !uses_ssm {
        output::line(&format!(
            "\nIts certificate still works. Revoke the one with CN={name} at your CA, and give AWS the new list:\n\n  \
             aws rolesanywhere import-crl --name CRL_NAME --crl-data fileb://crl.pem --trust-anchor-arn ARN --enabled\n\n\
             Use update-crl if one is imported already."
        ))?;
    }
    Ok(output::line("AWS credentials that the machine holds last until they expire.")?)
}

/// Its provider ID may be one that its owner has set.
fn is_ours(node: &cluster::Node) -> bool {
    node.provider_id.starts_with("nodegraft://") || node.condition.is_some()
}

async fn deregister(id: &str, region: &str, profile: Option<&str>) -> Result<bool> {
    let http = Http::public()?;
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
    use super::*;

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
