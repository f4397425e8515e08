//! Watches the CSRs for our signer name, and approves, denies and signs them.

use cluster::api_error::is_conflict;
use cluster::overlay_peers::explain;
use futures::{StreamExt, future};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use mesh::frame::SIGNER;
use model::Result;
use serde_json::{Value, json};

use super::enroller::Enroller;
use super::requester;
use crate::backoff::WatchBackoff;
use crate::control::ca::OverlayCa;
use crate::control::denial::is_denial;

/// Nobody waits for an older CSR, and answering it could undo a newer one.
const MAX_AGE: SignedDuration = SignedDuration::from_mins(5);
const CONCURRENCY: usize = 16;

pub struct CsrSigner<'a> {
    /// Gives one with the configuration in force.
    pub enroller: &'a dyn Fn() -> Enroller<'a>,
    pub ca: &'a OverlayCa,
}

impl CsrSigner<'_> {
    pub async fn run(&self) {
        let api = Api::<Csr>::all((self.enroller)().records.client.clone());
        let ours = watcher::Config::default().fields(&format!("spec.signerName={SIGNER}"));
        let csrs = watcher(api.clone(), ours).backoff(WatchBackoff::default()).applied_objects();
        let pending = csrs.filter_map(|csr| future::ready(csr.ok().filter(is_pending)));
        let handle = async |csr: Csr| {
            let name = csr.name_any();
            let attempt = || async {
                let node = requester::node_name(&csr.spec).unwrap_or_default();
                (self.enroller)().sync.until_in_sync_for(node).await?;
                self.reconcile(&api, &name).await
            };
            if let Err(problem) = net::retrying(attempt).await {
                tracing::warn!("{}", problem.during(format!("cannot answer {name}")).one_line());
            }
        };
        pending.for_each_concurrent(CONCURRENCY, handle).await;
    }

    /// Takes a CSR one step further. Its approval comes back as an event, and any replica may then
    /// sign it.
    async fn reconcile(&self, api: &Api<Csr>, name: &str) -> Result<()> {
        // An event can be old. Acting on a CSR that is settled would bring back a key since replaced.
        let Some(csr) = &api.get_opt(name).await.map_err(explain)?.filter(is_pending) else {
            return Ok(());
        };
        let params = PatchParams::default();
        let is_approved = has_condition(csr, "Approved");
        let written = match (self.enroller)().enrol_node(&csr.spec).await {
            Err(problem) if is_denial(&problem) && !is_approved => {
                let user = csr.spec.username.as_deref().unwrap_or_default();
                tracing::warn!("denied {user}: {}", problem.cause);
                let denial = condition("Denied", &format!("{}\n{}", problem.cause, problem.fix));
                api.patch_approval(name, &params, &status_patch(csr, denial)).await
            }
            Err(problem) => return Err(problem),
            Ok((member, _)) if !is_approved => {
                tracing::info!("enrolled {} at {}", member.name, member.address);
                let approval =
                    condition("Approved", &format!("Its address is {}.", member.address));
                api.patch_approval(name, &params, &status_patch(csr, approval)).await
            }
            Ok((member, request)) => {
                let chain = self.ca.sign_node(&member, &request.public_key)?;
                let signed = json!({"certificate": ByteString(chain.into())});
                api.patch_status(name, &params, &status_patch(csr, signed)).await
            }
        };
        match written {
            Err(error) if !is_conflict(&error) => Err(explain(error)),
            // After a conflict, another replica has taken this step.
            _ => Ok(()),
        }
    }
}

fn condition(kind: &str, message: &str) -> Value {
    let condition =
        json!({"type": kind, "status": "True", "reason": "NodegraftHub", "message": message});
    json!({"conditions": [condition]})
}

/// It applies only to the CSR as it was read.
fn status_patch(csr: &Csr, status: Value) -> Patch<Value> {
    Patch::Merge(json!({"metadata": {"resourceVersion": csr.resource_version()}, "status": status}))
}

fn has_condition(csr: &Csr, kind: &str) -> bool {
    let conditions = csr.status.iter().flat_map(|status| &status.conditions);
    conditions.flatten().any(|condition| condition.type_ == kind)
}

fn is_pending(csr: &Csr) -> bool {
    let is_signed = csr.status.as_ref().is_some_and(|status| status.certificate.is_some());
    let is_too_old = csr
        .creation_timestamp()
        .is_some_and(|made| Timestamp::now().duration_since(made.0) >= MAX_AGE);
    !(is_signed || is_too_old || has_condition(csr, "Denied") || has_condition(csr, "Failed"))
}
