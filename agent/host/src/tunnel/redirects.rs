//! The destination NAT from the API server's public addresses to its private ones. Its iptables chain
//! exists only on a node that needs it.

use model::Result;
use model::resource::{Redirect, Tunnel};

use crate::iptables;

const CHAIN: &str = "NODEGRAFT-OUTPUT";

/// As iptables words them. A connection from another of the machine's addresses is left alone, and
/// can so find out whether the public address answers again.
fn rules(node: &Tunnel) -> Vec<String> {
    let rule = |Redirect { public, private }: &Redirect| {
        format!(
            "-A {CHAIN} -s {}/32 -d {}/32 -p tcp -m tcp --dport {} -j DNAT --to-destination {private}",
            node.address,
            public.ip(),
            public.port()
        )
    };
    node.redirects.iter().map(rule).collect()
}

async fn is_jumped_to() -> bool {
    iptables::rules("nat", "OUTPUT").await.is_some_and(|rules| rules.contains(CHAIN))
}

pub async fn are_in_place(node: &Tunnel) -> bool {
    let Some(chain) = iptables::rules("nat", CHAIN).await else { return node.redirects.is_empty() };
    let present = chain.lines().filter(|line| line.starts_with("-A")).map(str::trim_end);
    present.eq(&rules(node)) && is_jumped_to().await
}

pub async fn apply(node: &Tunnel) -> Result<()> {
    if are_in_place(node).await {
        return Ok(());
    }
    if node.redirects.is_empty() {
        return remove().await;
    }
    let mut script = format!("*nat\n:{CHAIN} - [0:0]\n{}\n", rules(node).join("\n"));
    if !is_jumped_to().await {
        script += &format!("-A OUTPUT -j {CHAIN}\n");
    }
    let what = "cannot redirect the API server's public addresses";
    iptables::apply("iptables", &(script + "COMMIT\n"), what).await
}

pub async fn remove() -> Result<()> {
    iptables::remove_chains(|name| name == CHAIN).await
}
