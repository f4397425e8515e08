//! What a machine's data plane can do, or has been set to do.

use std::ops::BitOr;

use serde::{Deserialize, Serialize};

/// A set of bits, so that a hub passes on those that it does not know. Release 0.1 has none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(u32);

impl Features {
    /// It copies a congestion mark from a datagram to the packet inside.
    pub const ECN: Self = Self(1);
    /// It sends no TCP or UDP packet with a wrong checksum.
    pub const CHECKSUMS: Self = Self(2);
    pub const PORT_MAPPING: Self = Self(4);
    pub const PORT_PROBING: Self = Self(8);
    /// Those that no setting turns off.
    pub const BUILT_IN: Self = Self(Self::ECN.0 | Self::CHECKSUMS.0);

    pub fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }

    pub fn is_empty(&self) -> bool {
        self.0 == 0
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
