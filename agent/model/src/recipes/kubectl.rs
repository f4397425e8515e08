//! kubectl, for people on the node. Nothing waits for it.

use super::{Built, Inputs};
use crate::paths;
use crate::resource::Spec;

pub fn software(inputs: &Inputs) -> Built {
    let path = format!("{}/kubectl", paths::LOCAL_BIN_DIR);
    Ok(vec![Spec::Program { path, download: inputs.release()?.kubectl.clone() }.into()])
}
