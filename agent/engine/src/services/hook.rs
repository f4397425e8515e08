//! The checks and effects that a component can attach to a resource.

use std::path::Path;

use artifacts::files;
use host::{certificates, images, kernel, selinux, tunnel};
use model::Result;
use model::resource::{Hook, Resource, Validator};

use super::{checkpoints, torn_state};
use crate::state::StateDir;

pub async fn before_change(resource: &Resource) -> Result<()> {
    for hook in &resource.before_change {
        run(hook).await?;
    }
    Ok(())
}

async fn run(hook: &Hook) -> Result<()> {
    match hook {
        Hook::RefuseIfRetired => StateDir::system().check_not_retired(),
        Hook::UnlinkCertificateOfOtherCa { link, ca } => {
            let link = Path::new(link);
            if link.is_symlink() && certificates::is_from_another_ca(link, ca) {
                files::remove(link)?;
            }
            Ok(())
        }
        Hook::RecreatePodsOutside(cidr) => tunnel::recreate_pods_outside(*cidr).await,
        Hook::StopFilteringBridges => kernel::stop_filtering_all_bridges(),
        Hook::RestoreLabels(paths) => selinux::restore_labels(paths).await,
        Hook::RemoveCheckpointsOfOtherPolicies { root, kubelet } => {
            let old = StateDir::system().config_in_force().map(|config| config.kubelet);
            checkpoints::remove_those_of_other_policies(root, kubelet, old.as_ref())
        }
        Hook::SetAsideIfTorn(states) => torn_state::set_aside(states).await,
    }
}

pub async fn validate(validator: Validator, path: &Path) -> Result<()> {
    match validator {
        Validator::RuntimeConfig => images::check_configuration(path).await,
        Validator::RegistryHosts => images::check_registry_cas(path),
    }
}
