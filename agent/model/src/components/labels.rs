//! The Node's labels. kubelet sets them only when it registers, so later changes are ours to make.

use super::{Built, Inputs};
use crate::resource::{Resource, Spec};

pub fn on_node(inputs: &Inputs) -> Built {
    inputs.cluster()?;
    let labels = inputs.labels()?.into_iter().map(|(key, value)| Spec::Label { key, value });
    Ok(labels.map(Resource::from).collect())
}
