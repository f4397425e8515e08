//! What is read from the machine.

use model::firewall::{iptables, nft_json};
use model::ledger::StoredLedger;
use model::{fstab, mounts, removal};

use crate::world::{World, debian, inputs};
use crate::{Parser, texts};

pub const LEDGER: Parser = Parser {
    name: "ledger",
    seeds: || [texts("1/ledger.json"), texts("2/ledger-entries.json")].concat(),
    check: ledger,
};
/// The mounts, fstab, and the owner's firewall rules.
pub const SYSTEM_TABLES: Parser =
    Parser { name: "system-tables", seeds: table_seeds, check: system_table };

fn ledger(bytes: &[u8]) -> bool {
    let Ok(stored) = serde_json::from_slice::<StoredLedger>(bytes) else { return false };
    let ledger = stored.ledger;
    assert_eq!(serde_json::from_value(serde_json::json!(ledger)).ok().as_ref(), Some(&ledger));
    assert!(removal::plan(&ledger, false).iter().all(|step| ledger.entries.contains_key(&step.id)));
    World { ledger, ..World::default() }.plan(&inputs(debian(), ""));
    true
}

fn table_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "2 1 8:1 /a /k/a\\040b\\134 rw - ext4 /dev/a rw\n",
        "UUID=1 / ext4 defaults 0 1\n/swap.img\tnone\tswap\tsw\t0\t0\n",
        "-P INPUT DROP\n-N a\n-A INPUT ! -i eth+ -s 10.0.0.0/8 -p tcp -m multiport --dports 1:2,3 -j a\n\
         -A a -m conntrack --ctstate NEW -m comment --comment \"x y\" -j ACCEPT\n",
        r#"{"nftables": [{"chain": {"name": "in", "type": "filter", "hook": "input", "policy": "drop"}},
            {"rule": {"chain": "in", "expr": [{"match": {"op": "==", "left": {"payload": {"protocol": "tcp", "field": "dport"}},
            "right": {"set": [22, {"range": [1, 2]}]}}}, {"accept": null}]}}]}"#,
    ];
    seeds.map(Into::into).into()
}

fn system_table(bytes: &[u8]) -> bool {
    let disabled = fstab::disable_swap(bytes);
    assert!(!fstab::has_swap(&disabled));
    // A line that nodegraft has disabled earlier is restored too.
    assert_eq!(fstab::restore_swap(&disabled), fstab::restore_swap(bytes));
    let accepted = [
        fstab::has_swap(bytes),
        !mounts::below(mounts::points(bytes), "/k".as_ref()).is_empty(),
        !iptables::parse(&String::from_utf8_lossy(bytes)).chains.is_empty(),
        !nft_json::parse(&serde_json::from_slice(bytes).unwrap_or_default()).chains.is_empty(),
    ];
    accepted.contains(&true)
}
