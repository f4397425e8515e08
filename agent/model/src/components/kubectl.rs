//! kubectl, for people on the node. Nothing waits for it.

use super::component::Component;
use super::inputs::{Built, Inputs};
use crate::paths;
use crate::resource::{Id, Kind, Resource, Spec};

pub const SOFTWARE: Component = Component::software("kubectl", software);

fn software(inputs: &Inputs) -> Built {
    let release = inputs.release()?;
    let path = format!("{}/kubectl", paths::LOCAL_BIN_DIR);
    let mut binary = Resource::from(Spec::Binary { path, download: release.kubectl.clone() });
    if inputs.first_join {
        // It leaves the bandwidth to what kubelet needs, and arrives while kubelet starts.
        let archives = [&release.cni_plugins.name, "containerd"];
        binary.needs.extend(archives.map(|name| Id::new(Kind::Archive, name)));
        binary.needs.push(Id::file(paths::KUBELET));
    }
    Ok(vec![binary])
}
