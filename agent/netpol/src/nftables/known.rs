//! Which packets pass without being judged, because their connection's first packet was.
//!
//! A connection that began while somebody had taken the rules away never was. Nothing tells it from
//! the older ones, so each packet of all their callers is judged from then on.

use std::collections::BTreeSet;
use std::net::SocketAddrV4;

use super::table::Table;
use crate::rules::GroupMember;

const UNVERIFIED: &str = "unverified";
/// Linux gives callers their ports from here on.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// `also` is a further condition on a caller's packet, which ends in a space.
pub fn accepting(also: &str) -> [String; 3] {
    [
        format!("ct state established {also}ip saddr . th sport != @{UNVERIFIED} accept"),
        "ct direction reply accept".into(),
        "ct state related accept".into(),
    ]
}

/// It has only the set that those rules name.
pub fn empty_table() -> Table {
    let mut table = Table::default();
    set_unverified(&mut table, &BTreeSet::new());
    table
}

pub fn set_unverified(table: &mut Table, callers: &BTreeSet<SocketAddrV4>) {
    let members = callers.iter().map(|caller| GroupMember(*caller.ip(), Some(caller.port())));
    table.add_set(UNVERIFIED, "ipv4_addr . inet_service", members.collect());
}

/// The kernel picks a TCP connection that it does not know up in the middle, and takes the first to
/// speak for the caller. These drop such a packet that meets the `condition`, unless its ports show
/// that it is the caller's.
pub fn refusing_servers_pickup(condition: &str) -> [String; 2] {
    [format!("sport < {FIRST_EPHEMERAL_PORT}"), format!("dport >= {FIRST_EPHEMERAL_PORT}")]
        .map(|port| format!("ct state new tcp flags & syn == 0 {condition} tcp {port} drop"))
}
