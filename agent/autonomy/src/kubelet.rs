//! Points kubelet at the stand-in or at the cluster. It reads which at its start, and its restart
//! touches no container.

use std::path::Path;
use std::time::Duration;

use artifacts::files;
use host::units::{self, Unit};
use model::paths::KUBELET_UNIT;
use model::{Result, Secret};
use tokio::time::Instant;

/// kubelet's unit reads it, if it exists.
const ENVIRONMENT: &str = "/run/nodegraft-autonomy/kubelet.env";
const KUBECONFIG: &str = "/run/nodegraft-autonomy/kubeconfig";

/// kubelet kills no unknown pod and deletes no volume until it has heard from each of its sources of
/// pods. This one can never answer, so a pod that the copy lacks loses nothing.
const SILENT_SOURCE: &str = "--manifest-url=http://127.0.0.1:0/";

/// By then a kubelet that could reach the API server has its pods and their Secrets in memory.
const SYNCED_AFTER: Duration = Duration::from_secs(20);
/// A shorter outage is not worth a restart.
const LONG_OUTAGE: Duration = Duration::from_secs(60);

fn kubeconfig_flag() -> String {
    format!("--kubeconfig={KUBECONFIG}")
}

/// From its next start on.
pub fn use_stand_in(kubeconfig: &Secret) -> Result<()> {
    files::write(Path::new(KUBECONFIG), 0o600, kubeconfig.expose().as_bytes())?;
    let flags = "--kube-api-content-type=application/json --rotate-certificates=false";
    let line =
        format!("NODEGRAFT_OFFLINE_ARGS=\"{} {flags} {SILENT_SOURCE}\"\n", kubeconfig_flag());
    files::write(Path::new(ENVIRONMENT), 0o600, line.as_bytes())
}

/// Restarts a kubelet that runs on the stand-in.
pub async fn use_cluster() -> Result<()> {
    files::remove(Path::new(ENVIRONMENT))?;
    files::remove(Path::new(KUBECONFIG))?;
    if look().await?.is_some_and(|kubelet| kubelet.is_on_stand_in) {
        tracing::info!("restarting kubelet, so that it goes back to the cluster");
        restart().await;
    }
    Ok(())
}

/// It does not wait, since kubelet's start comes after this service's own.
pub async fn restart() {
    units::restart_later_if_running(KUBELET_UNIT).await;
}

pub struct Running {
    pub is_on_stand_in: bool,
    pub age: Duration,
    /// Differs for each start.
    pub invocation: String,
}

pub async fn look() -> Result<Option<Running>> {
    let unit = Unit::look_up(KUBELET_UNIT).await?;
    Ok(unit.is_running().then(|| Running {
        is_on_stand_in: unit.arguments().contains(&kubeconfig_flag()),
        age: unit.running_for(),
        invocation: unit.invocation().to_owned(),
    }))
}

/// The start of the outage, if the node's credentials had worked for long enough before it that kubelet
/// has used them too. `listed_at` is when they gave this service its list of pods.
pub fn contact_until(listed_at: Option<Instant>, outage: Option<Instant>) -> Option<Instant> {
    let listed_at = listed_at?;
    outage.filter(|&outage| outage >= listed_at + SYNCED_AFTER)
}

impl Running {
    /// A kubelet that has had its pods from the cluster goes on by itself, and is left alone unless a
    /// container waits for its registry. `no_contact_for` is `None` if there has been no contact.
    pub fn needs_stand_in(&self, no_contact_for: Option<Duration>, awaits_registry: bool) -> bool {
        let Some(outage) = no_contact_for else { return !self.is_on_stand_in };
        let has_synced = self.age >= outage + SYNCED_AFTER;
        !self.is_on_stand_in && (!has_synced || (awaits_registry && outage >= LONG_OUTAGE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_kubelet_is_moved_only_if_it_lacks_its_pods_or_waits_for_a_registry() {
        let moves = |age, outage: Option<u64>, awaits_registry| {
            let age = Duration::from_secs(age);
            let kubelet = Running { is_on_stand_in: false, age, invocation: String::new() };
            kubelet.needs_stand_in(outage.map(Duration::from_secs), awaits_registry)
        };
        assert!(!moves(9000, Some(3600), false));
        assert!(!moves(9000, Some(30), true));
        assert!(moves(9000, Some(60), true));
        assert!(moves(15, Some(10), false));
        assert!(moves(9000, None, false));
    }

    #[test]
    fn a_line_that_was_up_without_working_credentials_is_no_contact() {
        let listed = Instant::now();
        let after = |seconds| Some(listed + Duration::from_secs(seconds));
        assert_eq!(contact_until(None, after(600)), None);
        assert_eq!(contact_until(Some(listed), after(5)), None);
        assert_eq!(contact_until(Some(listed), after(600)), after(600));
    }
}
