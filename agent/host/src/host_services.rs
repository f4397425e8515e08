//! The host's own services for which nodegraft writes settings.

use std::path::Path;

use model::components::{Reload, ServiceReader};
use model::facts::HostServices;
use model::{Result, paths};

use crate::process;
use crate::units::systemctl;

pub(crate) fn find() -> Result<HostServices> {
    let exists = |path: &str| Path::new(path).symlink_metadata().is_ok();
    let [service, timer] = paths::CLOUD_SETUP_UNITS;
    let enabled =
        [format!("NetworkManager.service.wants/{service}"), format!("timers.target.wants/{timer}")];
    Ok(HostServices {
        networkd: exists("/run/systemd/netif/state"),
        network_manager: process::find("NetworkManager").is_some(),
        cloud_setup: enabled.iter().any(|link| exists(&paths::unit_file(link)))
            && !has_secondary_address()?,
        // The one file of rules from before version 1.1 is its owner's, and excludes `rules.d`.
        fapolicyd: process::find("fagenrules").is_some()
            && !exists("/etc/fapolicyd/fapolicyd.rules"),
        kubeadm: ["/etc", "/usr/lib", "/lib"]
            .iter()
            .any(|root| exists(&format!("{root}/systemd/system/{}", paths::KUBEADM_DROP_IN))),
    })
}

/// nm-cloud-setup is what configures those, and somebody may log in through one.
fn has_secondary_address() -> Result<bool> {
    let networks = crate::interfaces::networks()?.into_iter();
    Ok(networks.filter(|(name, network)| name.starts_with('e') && network.addr().is_ipv4()).count()
        > 1)
}

pub async fn is_active(unit: &str) -> bool {
    systemctl(["is-active", "--quiet", unit]).answer().await.is_some()
}

/// Makes the service read its file again.
pub async fn reload(&ServiceReader { path, unit, reload, .. }: &ServiceReader) -> Result<()> {
    let Reload::Systemctl(verb) = reload else { return crate::firewall::firewalld::reload().await };
    let fix = format!("Check `journalctl -u {unit}`.");
    systemctl([verb, unit]).run(format!("{unit} has not taken {path}"), fix).await
}
