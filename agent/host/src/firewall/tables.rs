//! Reads every table of somebody else's that filters IPv4.

use model::firewall::obstacles::{FilterTool, OwnersTable};
use model::firewall::{iptables as listing, nft_json};
use model::paths::{POLICY_TABLE, POLICY_TABLE_COPY, SERVICES_TABLE};
use serde_json::Value;

use crate::iptables;
use crate::process::{self, Command};

/// These let the node's traffic through by other means, and may be large.
const KNOWN_TABLES: [&str; 5] =
    [POLICY_TABLE, POLICY_TABLE_COPY, SERVICES_TABLE, "firewalld", "kube-proxy"];

/// What cannot be read is left out.
pub async fn owners_tables() -> Vec<OwnersTable> {
    let (filter, chains) = tokio::join!(iptables::filter_table(), nft(&["list", "chains"]));
    let mut tables =
        Vec::from_iter(filter.map(|table| OwnersTable { tool: FilterTool::Iptables, table }));

    // The kernel lists a legacy table only once something has used it.
    let legacy_names = std::fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
    let has_legacy = legacy_names.lines().any(|name| name == "filter");
    let uses_legacy = has_legacy
        && Command::new("iptables", ["--version"])
            .answer()
            .await
            .is_some_and(|version| !version.contains("nf_tables"));
    if has_legacy
        && !uses_legacy
        && let Some(rules) = Command::new("iptables-legacy", ["-w", "-S"]).answer().await
    {
        tables
            .push(OwnersTable { tool: FilterTool::IptablesLegacy, table: listing::parse(&rules) });
    }

    let is_known = |family: &str, table: &str, chain: &str| {
        let is_iptables =
            family == "ip" && table == "filter" && ["INPUT", "FORWARD"].contains(&chain);
        KNOWN_TABLES.contains(&table) || (is_iptables && !uses_legacy)
    };
    for (family, name) in nft_json::filtering_tables(&chains, is_known) {
        let mut table = nft_json::parse(&nft(&["list", "table", &family, &name]).await);
        table.chains.retain(|chain, _| !is_known(&family, &name, chain));
        tables.push(OwnersTable { tool: FilterTool::Nftables { family, name }, table });
    }
    tables
}

async fn nft(arguments: &[&str]) -> Value {
    if process::find("nft").is_none() {
        return Value::Null;
    }
    let listing = Command::new("nft", [&["--json", "--terse"], arguments].concat()).answer().await;
    serde_json::from_str(&listing.unwrap_or_default()).unwrap_or_default()
}
