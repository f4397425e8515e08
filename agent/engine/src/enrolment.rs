//! The step that gets a node its place in the overlay.

use std::path::Path;

use futures::future::select_ok;
use host::store;
use jiff::Timestamp;
use mesh::frame::{SIGNER, Welcome};
use model::recipes::Attachment;
use model::{Problem, Result, Secret, paths};
use overlay::enrolment::{self, Enrolment, Keys};
use overlay::link::{self, Failure};
use serde::{Deserialize, Serialize};

use crate::admission::Membership;

const KEYS: &str = "/var/lib/nodegraft/identity/overlay.json";
const FORMAT: u32 = 1;

/// Keys belong to one node name.
#[derive(Serialize, Deserialize)]
struct Saved {
    node_name: String,
    keys: Keys,
}

/// Asks a hub what the node has, and enrols first if no hub accepts its certificate. A dry run
/// enrols nothing, and then has no answer.
pub async fn attach(
    hubs: &[String],
    membership: &Membership,
    dry_run: bool,
) -> Result<Option<Attachment>> {
    let node_name = membership.identity.profile().node_name.clone();
    let saved =
        store::load::<Saved>(Path::new(KEYS), FORMAT)?.filter(|saved| saved.node_name == node_name);
    let greeting =
        match saved.as_ref().filter(|saved| !saved.keys.need_certificate(Timestamp::now())) {
            Some(saved) => {
                Some(greet(hubs, &saved.keys).await.map(|welcome| (welcome, saved.keys.clone())))
            }
            None => None,
        };
    let (welcome, keys) = match greeting {
        Some(Ok(known)) => known,
        Some(Err(failure)) if !failure.rejected => return Err(failure.problem),
        _ => {
            select_ok(hubs.iter().map(|hub| Box::pin(link::dial(hub)))).await?;
            if dry_run {
                return Ok(None);
            }
            let keys = enrol(membership, node_name, saved.map(|saved| saved.keys)).await?;
            (greet(hubs, &keys).await.map_err(|failure| failure.problem)?, keys)
        }
    };
    let Welcome { you: member, network, .. } = welcome;
    host::tunnel::check_ranges(|local, on_link| network.clash(local, on_link))?;
    tracing::info!("the overlay knows this node at {}", member.address);
    let (address, pod_range) = (member.address, member.pod_range);
    let enrolment =
        Enrolment { format: enrolment::FORMAT, hubs: hubs.to_vec(), member, network, keys };
    let text = serde_json::to_string_pretty(&enrolment).expect("an enrolment is plain data");
    Ok(Some(Attachment { address, pod_range, mtu: mesh::MTU, enrolment: Secret::new(text) }))
}

/// A hub that rejects the node has more to say than one that is away.
async fn greet(hubs: &[String], keys: &Keys) -> Result<Welcome, Failure> {
    let rejection = std::cell::Cell::new(None);
    let attempts = hubs.iter().map(|hub| {
        Box::pin(async {
            let note = |failure: &Failure| {
                if failure.rejected {
                    rejection.set(Some(failure.clone()));
                }
            };
            link::connect(hub, keys).await.inspect_err(note)
        })
    });
    let first = select_ok(attempts).await.map(|(link, _)| link.welcome);
    first.map_err(|last| rejection.take().unwrap_or(last))
}

/// The keys are saved before the hub hears of them, so a second try asks with the same ones.
async fn enrol(membership: &Membership, node_name: String, earlier: Option<Keys>) -> Result<Keys> {
    host::files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
    let mut saved = Saved { keys: earlier.map_or_else(Keys::generate, Ok)?, node_name };
    store::save(Path::new(KEYS), FORMAT, &saved)?;
    let what = "cannot enrol in the overlay";
    let answer =
        membership.api.request_certificate(SIGNER, &saved.keys.request(&saved.node_name)?).await?;
    saved.keys.certificates = match answer {
        cluster::Answer::Issued(chain) => chain,
        cluster::Answer::Denied(message) => {
            let (cause, fix) =
                message.split_once('\n').unwrap_or((&message, "Ask the cluster's administrator."));
            return Err(Problem::new(what, format!("the hub refuses: {cause}"), fix));
        }
        cluster::Answer::None => {
            let fix = "Check that a hub runs for this cluster, and see its log: `journalctl -u nodegraft-hub`.";
            return Err(Problem::new(what, "no hub answered the node's certificate request", fix));
        }
    };
    store::save(Path::new(KEYS), FORMAT, &saved)?;
    Ok(saved.keys)
}
