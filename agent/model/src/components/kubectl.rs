//! kubectl, for people on the node. Nothing waits for it.

use super::{Built, Inputs};
use crate::paths;
use crate::resource::{Id, Kind, Resource, Spec};

pub fn software(inputs: &Inputs) -> Built {
    let (release, path) = (inputs.release()?, format!("{}/kubectl", paths::LOCAL_BIN_DIR));
    let mut program = Resource::from(Spec::Program { path, download: release.kubectl.clone() });
    if inputs.first_join {
        // It leaves the link to what kubelet needs, and arrives while kubelet starts.
        let archives = [&release.cni_plugins.name, "containerd"];
        program.needs.extend(archives.map(|name| Id::new(Kind::Archive, name)));
        program.needs.push(Id::file(paths::KUBELET));
    }
    Ok(vec![program])
}
