//! Keeps kubelet from starting on a copy of a node's disk. With AWS credentials, kubelet authenticates
//! through `nodegraft token`, which refuses a copy. With a client certificate it needs nobody's help.

use super::component::Component;
use super::inputs::{Built, Inputs};
use crate::paths::{self, KUBELET_UNIT};
use crate::profile::AuthMethod;
use crate::render::HEADER;
use crate::resource::{Id, Resource};

pub const DROP_IN: Component = Component::node("clone-guard", drop_in);

/// It matters only at kubelet's next start, so it restarts nothing.
fn drop_in(inputs: &Inputs) -> Built {
    if inputs.profile()?.auth_method != AuthMethod::Certificate {
        return Ok(Vec::new());
    }
    // Only the exit code 1 stops kubelet. A binary that is missing or too old gives another.
    let check = format!("{} check-clone; test $$? != 1", paths::AGENT);
    let file = Resource::file(
        paths::unit_file(&format!("{KUBELET_UNIT}.d/10-nodegraft-clone-guard.conf")),
        format!("{HEADER}[Service]\nExecStartPre=/bin/sh -c '{check}'\n"),
    );
    Ok(vec![file.before(Id::unit(KUBELET_UNIT))])
}
