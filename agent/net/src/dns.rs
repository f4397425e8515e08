//! Resolves names from `/etc/hosts` and `/etc/resolv.conf`. A static binary cannot load the C
//! library's resolver modules.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use hickory_resolver::config::{LookupIpStrategy, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::system_conf::read_system_conf;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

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

/// Asks the servers one after the other, as the C library does: a public one that is listed second
/// must not answer for a private name. The settings are read anew each time, since DHCP may change
/// them under a running service.
pub async fn look_up(name: &str) -> Result<Vec<SocketAddr>, String> {
    let unusable = |error| format!("/etc/resolv.conf names no usable DNS server ({error})");
    let (config, mut options) = read_system_conf().map_err(unusable)?;
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.timeout = options.timeout.clamp(Duration::from_secs(1), Duration::from_secs(3));
    options.attempts = 0;
    let mut last_error = String::new();
    let servers = config.name_servers();
    for server in servers.iter().cycle().take(servers.len().max(2)) {
        let single = ResolverConfig::from_parts(
            config.domain().cloned(),
            config.search().to_vec(),
            vec![server.clone()],
        );
        let builder = hickory_resolver::Resolver::builder_with_config(
            single,
            TokioRuntimeProvider::default(),
        );
        match builder.with_options(options.clone()).build().map_err(unusable)?.lookup_ip(name).await
        {
            Ok(found) => {
                return Ok(found.iter().map(|address| SocketAddr::new(address, 0)).collect());
            }
            Err(error) if error.is_nx_domain() || error.is_no_records_found() => {
                return Err("the DNS server knows no such name".into());
            }
            Err(error) => last_error = error.to_string(),
        }
    }
    Err(format!("no DNS server gave an answer ({last_error})"))
}
