//! Switches swap off, now and for later boots, unless kubelet is told to tolerate it.

use super::component::Component;
use super::inputs::{Built, Inputs};
use crate::paths;
use crate::render::HEADER;
use crate::resource::{Id, Resource, Spec};

pub const OFF: Component = Component::node("swap", off);

fn off(inputs: &Inputs) -> Built {
    let tolerated = inputs.config()?.kubelet.setting("fail-swap-on", "failSwapOn");
    let swap = &inputs.facts.swap;
    let has_swap = !swap.active.is_empty() || swap.in_fstab || swap.masked;
    if tolerated.as_deref() == Some("false") || !has_swap {
        return Ok(Vec::new());
    }
    // The rest would switch swap off at kubelet's next start, whether its pages fit or not.
    let off =
        Resource::from(Spec::SwapOff).before(Id::unit(paths::KUBELET_UNIT)).holding_component();
    let lines = Resource::from(Spec::SwapLinesOff { path: paths::FSTAB.into() });
    // Swap units, zram and discovered partitions are not in fstab, but all hang from this target.
    let mask =
        Resource::from(Spec::Link { path: paths::SWAP_TARGET.into(), target: "/dev/null".into() });
    // Some services and cloud agents switch swap on by themselves.
    let at_start = Resource::file(
        "/etc/systemd/system/kubelet.service.d/10-nodegraft-swap.conf",
        format!("{HEADER}[Service]\nExecStartPre=-/sbin/swapoff --all\n"),
    );
    let mut resources = [lines, mask, at_start].map(|lasting| lasting.needs(off.id())).to_vec();
    resources.push(off);
    Ok(resources)
}
