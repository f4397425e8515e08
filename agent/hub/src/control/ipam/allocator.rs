//! Finds a free block, and claims it.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use model::Result;
use model::cidr::overlap;

use super::blocks::blocks;
use super::claims::{CidrOwners, Claims, cidr_claim};
use super::subnets::SubnetSelection;

/// The block that a name had before.
#[derive(Clone, Copy)]
pub enum PreviousBlock {
    /// Its record is enrolled with it, so it gives way to nobody.
    InUse(Ipv4Net),
    Freed(Ipv4Net),
}

impl PreviousBlock {
    fn cidr(self) -> Ipv4Net {
        let (Self::InUse(cidr) | Self::Freed(cidr)) = self;
        cidr
    }
}

/// Keeps the block that `owner` had if it still may, or else finds one, or else denies the
/// enrolment. `reserved` are other peers' CIDRs, whose claims may be lost.
pub async fn allocate(
    claims: &Claims,
    selection: &SubnetSelection,
    owner: &str,
    previous: Option<PreviousBlock>,
    reserved: &BTreeSet<Ipv4Net>,
) -> Result<Ipv4Net> {
    if let Some(PreviousBlock::InUse(block)) = previous
        && selection.contains(&block)
        && claims.hold(&cidr_claim(block), owner).await?
    {
        return Ok(block);
    }
    // Only a new list may say that all are taken.
    for is_last_try in [false, true] {
        let owners =
            if is_last_try { claims.fresh_owners().await? } else { claims.recent_owners().await? };
        let is_free = |block: &Ipv4Net| {
            !is_contested(&owners, block, owner)
                && !reserved.iter().any(|other| overlap(*other, *block))
        };
        // Its pods may still run in a CIDR whose claim has outlived its record.
        let claimed = owners.iter().filter(|(_, holder)| *holder == owner).map(|(cidr, _)| *cidr);
        let own = previous.map(PreviousBlock::cidr).into_iter().chain(claimed);
        let new = selection.subnets.iter().flat_map(|subnet| blocks(subnet, owner));
        for block in own.filter(|block| selection.contains(block)).chain(new).filter(is_free) {
            if try_claim(claims, block, owner).await? {
                return Ok(block);
            }
        }
    }
    Err(selection.exhausted())
}

/// A CIDR of another size, from another nodePrefix, has another name but may overlap.
fn is_contested(owners: &CidrOwners, block: &Ipv4Net, owner: &str) -> bool {
    // The look-up spares a scan for most of the blocks that are taken.
    owners.get(block).is_some_and(|holder| holder != owner)
        || owners.iter().any(|(cidr, holder)| overlap(*cidr, *block) && holder != owner)
}

/// Of two replicas that claim overlapping CIDRs at once, at least one sees the other's claim
/// afterwards, and gives way. Its own claim is then collected like any unused one: deleting it could
/// take it from under a replica that enrols the same name.
async fn try_claim(claims: &Claims, block: Ipv4Net, owner: &str) -> Result<bool> {
    Ok(claims.hold(&cidr_claim(block), owner).await? && !claims.is_overlapped(block, owner).await?)
}
