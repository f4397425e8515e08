//! The reference CNI plugins. Other plugins in their directory are left alone.

use super::{Built, Inputs};
use crate::paths;
use crate::resource::{Id, Resource, Spec};

pub fn software(inputs: &Inputs) -> Built {
    let plugins = Spec::Archive {
        directory: paths::CNI_BIN_DIR.into(),
        download: inputs.release()?.cni_plugins.clone(),
        folder: "",
        skip: &[],
    };
    Ok(vec![Resource::from(plugins).before(Id::unit(paths::KUBELET_UNIT))])
}
