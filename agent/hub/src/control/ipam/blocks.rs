//! Which addresses and pod CIDRs a subnet has to give out.

use ipnet::Ipv4Net;
use model::Digest;
use model::pool::Subnet;

/// The blocks of a subnet, in the order in which `name` tries them. The order depends on the name
/// alone, so two replicas that enrol one node agree, and two nodes seldom collide.
pub fn blocks(subnet: &Subnet, name: &str) -> impl Iterator<Item = Ipv4Net> + use<> {
    let prefix = subnet.block_prefix;
    let network = subnet.cidr.network().to_bits();
    let total = 1u32 << (prefix - subnet.cidr.prefix_len());
    // Single addresses leave out the subnet's first and last.
    let skipped = u32::from(prefix == 32 && total > 2);
    let count = total - 2 * skipped;
    let offset = u32::from_str_radix(&Digest::of(name).as_str()[..7], 16).unwrap_or(0);
    (0..count).filter_map(move |step| {
        let index = skipped + (offset + step) % count;
        Ipv4Net::new((network + (index << (32 - prefix))).into(), prefix).ok()
    })
}
