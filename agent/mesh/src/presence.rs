//! Which peers are connected to a hub, in one or two bytes for each.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

/// As many as fit in one frame, however far apart their addresses are.
pub const MAX_PRESENCES: usize = 2000;

/// Whether each is online.
///
/// The text is base64 of one LEB128 number for each address, in ascending order: twice its distance
/// from the one before or from 0.0.0.0, plus 1 if it is online.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Presences(pub BTreeMap<Ipv4Addr, bool>);

impl From<Presences> for String {
    fn from(presences: Presences) -> Self {
        let mut bytes = Vec::new();
        let mut last = 0;
        for (address, online) in presences.0 {
            let mut number = u64::from(address.to_bits() - last) << 1 | u64::from(online);
            last = address.to_bits();
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
        STANDARD_NO_PAD.encode(bytes)
    }
}

impl TryFrom<String> for Presences {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        decode(&text).ok_or("it is no list of presences")
    }
}

fn decode(text: &str) -> Option<Presences> {
    let bytes = STANDARD_NO_PAD.decode(text).ok()?;
    let mut presences = BTreeMap::new();
    let mut address = 0u32;
    for digits in bytes.split_inclusive(|&byte| byte < 0x80) {
        if digits.len() > 5 || *digits.last()? >= 0x80 || presences.len() == MAX_PRESENCES {
            return None;
        }
        let number = digits.iter().rfold(0, |high, &byte| high << 7 | u64::from(byte & 0x7f));
        address = address.checked_add(u32::try_from(number >> 1).ok()?)?;
        presences.insert(Ipv4Addr::from_bits(address), number & 1 == 1);
    }
    Some(Presences(presences))
}
