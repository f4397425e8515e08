//! Follows one hub's rules at a time, since two may lag differently.
//!
//! The connection is root's own and checks the hub's certificate. Nothing in it passes through the
//! overlay's service, which could otherwise loosen the rules.

use std::io;
use std::time::Duration;

use backon::BackoffBuilder;
use model::{ErrorKind, Result};
use netpol::rules::PodAddresses;
use overlay::enrolment::Enrolment;
use overlay::first_hub::{BACKOFF, first_to_agree};
use overlay::hub_client::{self, Feed, HubError};
use overlay::learnt_hubs::LearntHubs;
use overlay::lines::{self, KEEPALIVE};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::time::{Instant, sleep, timeout};

use crate::control::HubLink;
use crate::settings::enrolment;
use crate::state::FirewallState;

const MAX_UPDATE_BYTES: usize = 64 << 20;
/// A connection that has lasted this long has worked.
const STABLE: Duration = Duration::from_secs(5);
/// On a first join the service may start just before the enrolment is saved.
const ENROLMENT_POLL: Duration = Duration::from_millis(100);

pub async fn stay_connected(state: &FirewallState) -> ! {
    if !state.settings.follows_hub() {
        state.hub.send_replace(HubLink::Unneeded);
        std::future::pending::<()>().await;
    }
    let mut delays = BACKOFF.build();
    loop {
        match try_each_hub(state).await {
            Ok(()) => {
                state.hub.send_replace(HubLink::Connecting);
                delays = BACKOFF.build();
            }
            Err(problem) => {
                if problem.kind == ErrorKind::NotOffered {
                    state.fail_open_until_first_rules();
                }
                let failed = HubLink::Failed(problem.clone());
                if state.hub.send_replace(failed.clone()) != failed {
                    tracing::warn!("{}", problem.one_line());
                }
            }
        }
        sleep(delays.next().unwrap_or_default()).await;
    }
}

/// Succeeds when a connection that has worked comes to its end.
async fn try_each_hub(state: &FirewallState) -> Result<()> {
    let enrolment = loop {
        match enrolment()? {
            Some(enrolment) => break enrolment,
            None => sleep(ENROLMENT_POLL).await,
        }
    };
    let mut hubs = LearntHubs::of_root(&enrolment.hubs).addresses();
    let mut outcome = Ok(());
    let subscribe = async |hub: &str| {
        hub_client::subscribe(hub, &enrolment.keys, &host::proxy::saved(), Feed::Policy).await
    };
    while let Some(first) = first_to_agree(&hubs, &subscribe).await {
        let (index, stream) = first?;
        let hub = hubs.remove(index);
        let connected = Instant::now();
        let Err(error) = follow(state, &hub, &enrolment, stream).await else { return Ok(()) };
        if connected.elapsed() > STABLE && matches!(*state.hub.borrow(), HubLink::Following { .. })
        {
            return Ok(());
        }
        outcome = Err(HubError::broken(&hub, &error).problem);
    }
    outcome
}

/// Succeeds if it has ended because the node's enrolment has changed.
async fn follow(
    state: &FirewallState,
    hub: &str,
    used: &Enrolment,
    stream: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(stream);
    let is_outdated = async {
        while enrolment().is_ok_and(|saved| saved.as_ref() == Some(used)) {
            sleep(KEEPALIVE).await;
        }
    };
    tokio::select! {
        ended = receive_rules(state, hub, reader) => ended,
        ended = report_addresses(state, writer) => ended,
        () = is_outdated => Ok(()),
    }
}

async fn receive_rules(
    state: &FirewallState,
    hub: &str,
    reader: impl AsyncRead + Unpin,
) -> io::Result<()> {
    let mut reader = BufReader::new(reader);
    let snapshot = loop {
        if let Some(snapshot) = lines::read(&mut reader, MAX_UPDATE_BYTES).await? {
            break snapshot;
        }
    };
    state.replace_rules(snapshot);
    state.hub.send_replace(HubLink::Following { address: hub.into() });
    tracing::info!("following the NetworkPolicy rules of the hub {hub}");
    loop {
        if let Some(update) = lines::read(&mut reader, MAX_UPDATE_BYTES).await? {
            state.update_rules(update);
        }
    }
}

async fn report_addresses(
    state: &FirewallState,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut leases = state.leases.subscribe();
    let mut reported: Option<PodAddresses> = None;
    loop {
        let addresses = leases.borrow_and_update().addresses();
        let news = if reported.as_ref() == Some(&addresses) { None } else { Some(&addresses) };
        lines::write(&mut writer, news).await?;
        reported = Some(addresses);
        let _ = timeout(KEEPALIVE, leases.changed()).await;
    }
}
