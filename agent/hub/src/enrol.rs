//! Answers the certificate requests of nodes. Only the API server's word on who asked is trusted.

use futures::{StreamExt, future};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use mesh::frame::SIGNER;
use mesh::map::{Key, Member, Role};
use model::config::{HubConfig, Subnet};
use model::pool::{AllocationRequest, Pool, Term};
use model::{ErrorKind, Problem, Result};
use serde_json::json;

use crate::api::{Pauses, explain, is_conflict};
use crate::authority::{Authority, Request};
use crate::claims::{self, Claims, Earlier};
use crate::keeper::Keeper;
use crate::pools::Pools;
use crate::records;
use crate::switchboard::Switchboard;
use cluster::overlay_peers::{PeerSpec, Records};

/// Nobody waits for an older request, and answering it could undo a newer one.
const MAX_AGE_SECONDS: i64 = 300;

pub struct Registrar<'a> {
    pub config: &'a HubConfig,
    pub records: &'a Records,
    pub claims: &'a Claims,
    pub pools: &'a Pools,
    pub authority: &'a Authority,
    pub keeper: &'a Keeper<'a>,
}

fn denied(cause: impl Into<String>, fix: impl Into<String>) -> Problem {
    Problem::new("enrolment denied", cause, fix).with_kind(ErrorKind::EnrolmentDenied)
}

impl Registrar<'_> {
    pub async fn serve(&self, board: &Switchboard) {
        let api = Api::<Csr>::all(self.records.client.clone());
        let ours = watcher::Config::default().fields(&format!("spec.signerName={SIGNER}"));
        let requests = watcher(api.clone(), ours).backoff(Pauses::default()).applied_objects();
        let open = requests.filter_map(|request| future::ready(request.ok().filter(is_open)));
        open.for_each_concurrent(16, async |request| {
            let name = request.name_any();
            let answer = || async {
                self.keeper.until_certain_of(node_name(&request).unwrap_or_default()).await?;
                self.answer(&api, &name, board).await
            };
            if let Err(problem) = net::retrying(answer).await {
                tracing::warn!("{}", problem.during(format!("cannot answer {name}")).one_line());
            }
        })
        .await;
    }

    async fn answer(&self, api: &Api<Csr>, name: &str, board: &Switchboard) -> Result<()> {
        // An event can be old. Acting on one that is settled would bring back a key since replaced.
        let Some(csr) = &api.get_opt(name).await.map_err(explain)?.filter(is_open) else {
            return Ok(());
        };
        let options = PatchParams::default();
        let verdict = |kind: &str, message: String| {
            let condition = json!({"type": kind, "status": "True", "reason": "NodegraftHub", "message": message});
            Patch::Merge(
                json!({"metadata": {"resourceVersion": csr.resource_version()}, "status": {"conditions": [condition]}}),
            )
        };
        let approved = csr.status.as_ref().is_some_and(|status| {
            status.conditions.iter().flatten().any(|c| c.type_ == "Approved")
        });
        // The approval comes back as an event, and any replica may then sign.
        let written = match self.decide(csr, board).await {
            Err(problem) if problem.kind == ErrorKind::EnrolmentDenied && !approved => {
                tracing::warn!(
                    "denied {}: {}",
                    csr.spec.username.as_deref().unwrap_or_default(),
                    problem.cause
                );
                api.patch_approval(
                    name,
                    &options,
                    &verdict("Denied", format!("{}\n{}", problem.cause, problem.fix)),
                )
                .await
            }
            Err(problem) => return Err(problem),
            Ok((member, _)) if !approved => {
                tracing::info!("enrolled {} at {}", member.name, member.address);
                api.patch_approval(
                    name,
                    &options,
                    &verdict("Approved", format!("Its address is {}.", member.address)),
                )
                .await
            }
            Ok((member, request)) => {
                let chain = k8s_openapi::ByteString(
                    self.authority.sign(&member.name, member.address, &request)?.into(),
                );
                let signed = json!({"metadata": {"resourceVersion": csr.resource_version()}, "status": {"certificate": chain}});
                api.patch_status(name, &options, &Patch::Merge(signed)).await
            }
        };
        written
            .map(drop)
            .or_else(|error| if is_conflict(&error) { Ok(()) } else { Err(explain(error)) })
    }

    async fn decide(&self, csr: &Csr, board: &Switchboard) -> Result<(Member, Request)> {
        let name = node_name(csr).ok_or_else(|| {
            denied("only a node may enrol", "Ask as system:node:NAME, in the group system:nodes.")
        })?;
        let request = Request::parse(&csr.spec.request.0).ok_or_else(|| {
            denied(
                "the request holds no WireGuard key, or is malformed",
                "Enrol with `nodegraft init`.",
            )
        })?;
        let wish = &request.wish;
        let enter =
            self.enter(name, Role::Node, request.key, Some(&request), board.is_connected(name));
        let Some(pool) = wish.pool_name() else { return Ok((enter.await?, request)) };
        self.check_may_join(csr, wish)?;
        let limits = wish.limits(&self.config.pools);
        if let Some(limit) = self.pools.promise(pool, name, &request, limits).await? {
            return Err(denied(
                format!("the pool {pool} is full: {limit}"),
                "Raise its limits, or remove one of its nodes.",
            ));
        }
        let entered = enter.await;
        // After a fault of the hub, the record may still come.
        if entered.as_ref().err().is_none_or(|problem| problem.kind == ErrorKind::EnrolmentDenied) {
            self.pools.settle(pool, name).await?;
        }
        Ok((entered?, request))
    }

    fn check_may_join(&self, csr: &Csr, wish: &AllocationRequest) -> Result<()> {
        let Some(pool) = wish.hubs_word(&self.config.pools) else { return Ok(()) };
        // EKS names the role without its path.
        let pathless = |arn: &str| match arn.split_once(":role/") {
            Some((account, role)) => {
                format!("{account}:role/{}", role.rsplit('/').next().unwrap_or(role))
            }
            None => arn.to_owned(),
        };
        let roles = csr.spec.extra.iter().filter_map(|extra| extra.get("canonicalArn")).flatten();
        let caller: Vec<_> =
            csr.spec.groups.iter().flatten().chain(roles).map(|one| pathless(one)).collect();
        if pool.allow.is_empty() || pool.allow.iter().any(|one| caller.contains(&pathless(one))) {
            return Ok(());
        }
        Err(denied(
            format!("the pool {} is not open to {}", pool.name, caller.join(", ")),
            "Add one of those to the pool's `allow` in the hub's configuration.",
        ))
    }

    /// Writes a peer's record. It keeps the addresses that the name had, or gets new ones.
    pub async fn enter(
        &self,
        name: &str,
        role: Role,
        key: Key,
        request: Option<&Request>,
        connected: bool,
    ) -> Result<Member> {
        let (tls_key, wish) = (request.map(Request::tls_key), request.map(|one| &one.wish));
        let pool = wish.and_then(AllocationRequest::pool_name).map(str::to_owned);
        let enter = async |before: Option<PeerSpec>| {
            // The record has gone a moment ago, and it is not yet known whether it was lost.
            if before.is_none() && self.keeper.knows_as_revoked(name) {
                return Err(records::lost().transient());
            }
            let before = before.unwrap_or(PeerSpec::blank(role));
            if before.revoked {
                return Err(denied(
                    format!("{name} is revoked"),
                    format!("On the hub, run `nodegraft hub allow {name}`."),
                ));
            }
            if tls_key.as_ref().is_some_and(|key| before.has_retired(key)) {
                return Err(denied(
                    format!("the machine with these keys was removed as {name}"),
                    "To join it again with new keys, run `nodegraft uninstall` and then `nodegraft init` on it.",
                ));
            }
            if before.role != role {
                return Err(denied(
                    format!("a hub and a node cannot share the name {name}"),
                    "Rename one of them.",
                ));
            }
            if connected && before.tls_key.is_some() && before.tls_key != tls_key {
                let fix = "Stop that machine, and try again in half a minute.";
                return Err(denied(
                    format!("a machine with other keys is connected as {name}"),
                    fix,
                ));
            }
            if !self.claims.hold(&claims::of_key(key), name).await? {
                return Err(denied(
                    "another name holds this WireGuard key",
                    "Give each machine its own keys.",
                ));
            }
            // The same machine renews, and its pods must keep their addresses whatever it wishes now.
            let renews = before.key.is_some() && before.tls_key == tls_key;
            let offer = |purpose, all, had: Option<Ipv4Net>, terms| {
                self.offer(purpose, all, wish, had.filter(|_| renews), terms)
            };
            let (config, had) = (self.config, before.address.map(Into::into));
            let nodes = offer("node", &config.node_subnets, had, |pool| &pool.node_subnets)?;
            let earlier = if before.key.is_some() { Earlier::InUse } else { Earlier::Freed };
            let mut pod_cidr = None;
            if role == Role::Node && config.builtin_pod_network {
                let pods =
                    offer("pod", &config.pod_subnets, before.pod_cidr, |pool| &pool.pod_subnets)?;
                pod_cidr =
                    Some(self.block("pod", &pods, name, before.pod_cidr.map(earlier)).await?);
            }
            let address = self.block("node", &nodes, name, had.map(earlier)).await?;
            let advertise = self.config.advertise.clone().filter(|_| role == Role::Hub);
            Ok(PeerSpec {
                key: Some(key),
                tls_key: tls_key.clone(),
                address: Some(address.addr()),
                pod_cidr,
                pool: pool.clone(),
                capacity: pool.as_ref().and(wish).map(|wish| wish.capacity),
                advertise,
                revocation: None,
                ..before
            })
        };
        let peer = self.records.api.compare_and_swap(name, enter).await?;
        peer.member(name).ok_or_else(|| {
            denied("the cluster did not keep the record", "Apply `nodegraft hub manifest` again.")
        })
    }

    /// The subnets to draw from. A hub has no `wish`, and takes any.
    fn offer(
        &self,
        purpose: &str,
        all: &[Subnet],
        wish: Option<&AllocationRequest>,
        kept: Option<Ipv4Net>,
        terms: fn(&Pool) -> &[Term],
    ) -> Result<Vec<Subnet>> {
        let Some(wish) = wish else { return Ok(all.to_vec()) };
        let mut chosen = wish.subnets(all, &self.config.pools, terms);
        let has_kept = |one: &&Subnet| kept.is_some_and(|block| one.cidr.contains(&block));
        chosen.extend(all.iter().filter(has_kept).cloned());
        if !chosen.is_empty() {
            return Ok(chosen);
        }
        Err(denied(
            format!(
                "no {purpose} subnet matches the node's pool ({}) and zone ({}); the candidates are {}",
                wish.pool_name().unwrap_or("none"),
                wish.zone.as_deref().unwrap_or("none"),
                listed(all)
            ),
            "Correct the NodeClass's selector or the zone, or the subnets and pools of the hub.",
        ))
    }

    async fn block(
        &self,
        purpose: &str,
        subnets: &[Subnet],
        name: &str,
        earlier: Option<Earlier>,
    ) -> Result<Ipv4Net> {
        let reserved = self.keeper.cidrs_of_others(name);
        self.claims.allocate(subnets, name, earlier, &reserved).await?.ok_or_else(|| {
            denied(
                format!("the overlay's {purpose} range {} is full", listed(subnets)),
                "Add a subnet to the hub's configuration, or remove machines that are gone and let their quarantine end.",
            )
        })
    }
}

fn listed(subnets: &[Subnet]) -> String {
    let describe = |Subnet { id, cidr, zone, tags, .. }: &Subnet| {
        let id = Some(id.clone()).filter(|id| *id != cidr.to_string());
        let more = id.into_iter().chain(zone.iter().map(|zone| format!("in {zone}")));
        let more: Vec<_> =
            more.chain(tags.iter().map(|(key, value)| format!("{key}={value}"))).collect();
        if more.is_empty() { cidr.to_string() } else { format!("{cidr} ({})", more.join(", ")) }
    };
    subnets.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// The node that the API server says has asked.
fn node_name(csr: &Csr) -> Option<&str> {
    if !csr.spec.groups.iter().flatten().any(|group| group == "system:nodes") {
        return None;
    }
    csr.spec.username.as_deref()?.strip_prefix("system:node:")
}

fn is_open(csr: &Csr) -> bool {
    let status = csr.status.clone().unwrap_or_default();
    let closed = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| matches!(&*condition.type_, "Denied" | "Failed"));
    let age = csr
        .creation_timestamp()
        .map_or(0, |made| Timestamp::now().as_second() - made.0.as_second());
    !closed && status.certificate.is_none() && age < MAX_AGE_SECONDS
}
