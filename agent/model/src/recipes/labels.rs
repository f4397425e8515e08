//! The Node's labels. kubelet sets them only when it registers, so later changes are ours to make.

use super::{Built, Inputs};
use crate::resource::{Resource, Spec};

pub fn on_node(inputs: &Inputs) -> Built {
    inputs.cluster()?;
    let label =
        |(key, value): (&String, &String)| Spec::Label { key: key.clone(), value: value.clone() };
    Ok(inputs.config()?.labels.iter().map(label).map(Resource::from).collect())
}
