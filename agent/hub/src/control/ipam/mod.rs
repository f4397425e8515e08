//! Gives out node addresses and pod CIDRs, each to one owner however many replicas do so at once.

mod allocator;
mod blocks;
mod claims;
mod quarantine;
mod subnets;

pub(super) use self::allocator::{PreviousBlock, allocate};
pub use self::blocks::blocks;
pub use self::claims::ClaimSpec;
pub(super) use self::claims::{Claims, cidr_claim, key_claim};
pub(super) use self::quarantine::sweep;
pub(super) use self::subnets::{SubnetSelection, SubnetUse, select_subnets};
