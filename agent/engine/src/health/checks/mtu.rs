//! The MTU of the interface that has the node IP.

use host::interfaces;
use model::Problem;
use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    context.access().await?;
    if let Some(address) = context.node_address().await.or(context.facts.default_address)
        && let Some((name, mtu)) = interfaces::mtu_at(address).map_err(Outcome::Fail)?
    {
        return Ok(judge(&name, mtu));
    }
    Ok(Outcome::skip("no interface has the node's address yet"))
}

/// The ranges are nodeadm's: ordinary frames, or jumbo ones.
fn judge(interface: &str, mtu: u32) -> Outcome {
    let seen = format!("{interface} has the MTU {mtu}");
    match mtu {
        68..=1500 | 8000..=9001 => Outcome::Pass(seen),
        _ => Outcome::Fail(Problem::new(
            seen,
            "the links to a VPC carry up to 1500 bytes, or jumbo frames of 8000 to 9001",
            format!("Set it to fit the link, as with `ip link set {interface} mtu 1500`."),
        )),
    }
}

#[test]
fn only_ordinary_and_jumbo_frames_pass() {
    use model::health::Verdict::{Fail, Pass};
    let verdicts = [1500, 1501, 8000, 9002].map(|mtu| judge("eth0", mtu).verdict());
    assert_eq!(verdicts, [Pass, Fail, Pass, Fail]);
}
