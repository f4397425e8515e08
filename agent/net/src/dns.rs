//! Resolves names from `/etc/hosts` and `/etc/resolv.conf`. A static binary cannot load the C
//! library's resolver modules, so `getent` is asked about a name that those two do not resolve.
//!
//! On macOS the system resolves every name: `resolv.conf` lacks the servers that a VPN adds for its domains.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use hickory_resolver::Hosts;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{self, RecordType};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use resolv_conf::ScopedIp;
use tokio::time::{Instant, timeout, timeout_at};

use crate::defaults::CONNECT_TIMEOUT;

/// For all servers together, so that silence is reported as theirs, and not as the connection's.
const TIME_LIMIT: Duration = CONNECT_TIMEOUT.saturating_sub(Duration::from_secs(1));
/// `getent` has what the servers have left of this.
const WITH_GETENT: Duration = TIME_LIMIT.saturating_add(Duration::from_millis(500));

const IS_MACOS: bool = cfg!(target_vendor = "apple");

pub struct Resolver;

#[derive(Debug)]
pub struct Unresolved {
    pub name: String,
    pub cause: String,
}

impl fmt::Display for Unresolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.cause)
    }
}

impl std::error::Error for Unresolved {}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let name = name.as_str().to_owned();
            let mut addresses = match look_up(&name).await {
                Ok(addresses) => addresses,
                Err(cause) => return Err(Unresolved { name, cause }.into()),
            };
            // Many machines have an IPv6 address and no IPv6 route.
            addresses.sort_by_key(SocketAddr::is_ipv6);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// The settings are read anew each time, since DHCP may change them under a running service.
pub async fn look_up(name: &str) -> Result<Vec<SocketAddr>, String> {
    if IS_MACOS {
        return ask_system(name).await;
    }
    let mut found = match name.parse() {
        Ok(address) => vec![address],
        Err(_) => in_hosts_file(name),
    };
    if found.is_empty() {
        let deadline = Instant::now() + WITH_GETENT;
        let settings = Settings::parse(&std::fs::read("/etc/resolv.conf").unwrap_or_default());
        found = match settings.ask(name).await {
            Ok(found) => found,
            Err(cause) => ask_c_library(name, deadline).await.ok_or(cause)?,
        };
    }
    Ok(found.into_iter().map(|address| SocketAddr::new(address, 0)).collect())
}

/// What to do about a name that [`look_up`] has not found.
pub fn advice(name: &str) -> String {
    if IS_MACOS {
        format!(
            "Check the name and any VPN; `dscacheutil -q host -a name {name}` must give an address."
        )
    } else {
        format!("Check the name and /etc/resolv.conf; `getent hosts {name}` must give an address.")
    }
}

async fn ask_system(name: &str) -> Result<Vec<SocketAddr>, String> {
    match timeout(TIME_LIMIT, tokio::net::lookup_host((name, 0))).await {
        Ok(found) => found.map(Iterator::collect).map_err(|error| error.to_string()),
        Err(_) => Err("the system's resolver gave no answer in time".into()),
    }
}

fn in_hosts_file(name: &str) -> Vec<IpAddr> {
    let hosts = Hosts::from_system().unwrap_or_default();
    let Ok(name) = rr::Name::from_str_relaxed(name) else { return Vec::new() };
    let mut found = Vec::new();
    for kind in [RecordType::A, RecordType::AAAA] {
        if let Some(entry) = hosts.lookup_static_host(&Query::query(name.clone(), kind)) {
            found.extend(entry.answers().iter().filter_map(|record| record.data.ip_addr()));
        }
    }
    found
}

/// That reaches mDNS, sssd and the other sources in `nsswitch.conf`, and servers on a link-local address.
async fn ask_c_library(name: &str, deadline: Instant) -> Option<Vec<IpAddr>> {
    let mut getent = tokio::process::Command::new("getent");
    getent.args(["--", "ahosts", name]).stdin(Stdio::null()).kill_on_drop(true);
    let output = timeout_at(deadline, getent.output()).await.ok()?.ok()?;
    let listing = String::from_utf8_lossy(&output.stdout);
    // It lists each address once for each kind of socket.
    let for_tcp = listing.lines().filter(|line| line.contains(" STREAM"));
    let found = Vec::from_iter(for_tcp.filter_map(|line| line.split(' ').next()?.parse().ok()));
    if found.is_empty() { None } else { Some(found) }
}

/// What we can use of `resolv.conf`. As for the C library, a bad entry spoils no other.
struct Settings {
    servers: Vec<IpAddr>,
    search: Vec<rr::Name>,
    options: ResolverOpts,
}

impl Settings {
    fn parse(text: &[u8]) -> Self {
        let (config, _) = resolv_conf::Config::parse_with_errors(text);
        let has_no_zone = |server: &&ScopedIp| !matches!(server, ScopedIp::V6(_, Some(_)));
        let servers = config.nameservers.iter().filter(has_no_zone);
        let domains = config.get_last_search_or_domain();
        let mut settings = Self {
            servers: servers.map(IpAddr::from).collect(),
            search: domains.filter_map(|domain| rr::Name::from_str_relaxed(domain).ok()).collect(),
            options: ResolverOpts::default(),
        };
        let share = TIME_LIMIT / settings.tries() as u32;
        let options = &mut settings.options;
        options.timeout = Duration::from_secs(config.timeout.max(1).into()).min(share);
        options.attempts = 0;
        options.ndots = config.ndots as usize;
        options.edns0 = config.edns0;
        options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        settings
    }

    fn tries(&self) -> usize {
        self.servers.len().max(2)
    }

    /// Asks the servers one after the other, as the C library does: a public one that is listed second
    /// must not answer for a private name.
    async fn ask(&self, name: &str) -> Result<Vec<IpAddr>, String> {
        let mut cause =
            "/etc/hosts lacks it, and /etc/resolv.conf names no usable DNS server".to_owned();
        for &server in self.servers.iter().cycle().take(self.tries()) {
            let servers = vec![NameServerConfig::udp_and_tcp(server)];
            let single = ResolverConfig::from_parts(None, self.search.clone(), servers);
            let runtime = TokioRuntimeProvider::default();
            let builder = hickory_resolver::Resolver::builder_with_config(single, runtime);
            let answer =
                async { builder.with_options(self.options.clone()).build()?.lookup_ip(name).await };
            // The resolver's own limit is for one query, and each search domain makes another.
            cause = match timeout(TIME_LIMIT / self.tries() as u32, answer).await {
                Ok(Ok(found)) => return Ok(found.iter().collect()),
                Ok(Err(error)) if error.is_nx_domain() || error.is_no_records_found() => {
                    return Err("the DNS server knows no such name".into());
                }
                Ok(Err(error)) => format!("no DNS server gave an answer ({error})"),
                Err(_) => "no DNS server gave an answer in time".into(),
            };
        }
        Err(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_systems_resolver_gives_addresses_without_a_port() {
        let found = ask_system("localhost").await.unwrap();
        assert!(found.contains(&SocketAddr::from(([127, 0, 0, 1], 0))), "{found:?}");
    }

    #[test]
    fn a_bad_entry_spoils_no_other() {
        let text = format!(
            "nameserver fe80::1%eth0\nnameserver dns.test\nnameserver 192.0.2.1\nsearch a..b {} shop.test\n",
            "x".repeat(64)
        );
        let settings = Settings::parse(text.as_bytes());
        assert_eq!(settings.servers, [IpAddr::from([192, 0, 2, 1])]);
        assert_eq!(Vec::from_iter(settings.search.iter().map(rr::Name::to_string)), ["shop.test"]);
    }

    #[test]
    fn the_servers_share_the_time_that_a_connection_has() {
        let wait = |text: &str| Settings::parse(text.as_bytes()).options.timeout.as_millis();
        let server = "nameserver 192.0.2.1\n";
        assert_eq!(wait(server), 4500);
        assert_eq!(wait(&server.repeat(3)), 3000);
        assert_eq!(wait(&format!("{server}options timeout:0\n")), 1000);
    }
}
