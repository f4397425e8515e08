//! The reference CNI plugins. Other plugins in their directory are left alone.

use super::component::Component;
use super::inputs::{Built, Inputs};
use super::teardown::{Cleanup, Residue, Stage, Teardown};
use crate::paths;
use crate::resource::{Id, Resource, Spec};

pub const PLUGINS: Component =
    Component { residue, ..Component::software("cni-plugins", software) };

fn software(inputs: &Inputs) -> Built {
    let plugins = Spec::Archive {
        directory: paths::CNI_BIN_DIR.into(),
        download: inputs.release()?.cni_plugins.clone(),
        folder: "",
        skip: &[],
    };
    Ok(vec![Resource::from(plugins).before(Id::unit(paths::KUBELET_UNIT))])
}

/// The state and the configuration of whichever CNI has run here.
fn residue(teardown: &Teardown) -> Vec<Residue> {
    if !teardown.removes_node_data() {
        return Vec::new();
    }
    Stage::Reverted.removes([
        Cleanup::Tree("/var/lib/cni".into()),
        Cleanup::Tree(paths::CNI_CONFIG_DIR.into()),
        Cleanup::EmptyDirectory("/etc/cni".into()),
    ])
}
