//! One mapping in a router, by PCP, NAT-PMP or UPnP.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use crab_nat::{
    InternetProtocol, PortMapping, PortMappingOptions, PortMappingType, TimeoutConfig, natpmp, pcp,
};
use igd_next::aio::Gateway;
use igd_next::aio::tokio::{Tokio, search_gateway};
use igd_next::{AddPortError, PortMappingProtocol, RemovePortError, SearchOptions};

/// What a machine that dies leaves behind lapses after this long.
const LIFETIME_SECONDS: u32 = 3600;
const TIMEOUTS: TimeoutConfig = TimeoutConfig {
    initial_timeout: Duration::from_millis(250),
    max_retries: 2,
    max_retry_timeout: None,
};
const SSDP_PORT: u16 = 1900;
const SSDP_TIMEOUT: Duration = Duration::from_secs(3);
/// What the router's own page shows.
const DESCRIPTION: &str = "nodegraft";
/// How many external ports are tried, if other machines have them.
const MAX_UPNP_PORTS: u16 = 16;
const MAX_UPNP_ENTRIES: u32 = 128;

/// Who asks whom for what.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    pub router: Ipv4Addr,
    pub own: IpAddr,
    pub port: NonZeroU16,
    /// PCP lets only those who know it change the mapping, so it must outlast the process.
    pub nonce: pcp::Nonce,
}

pub struct Lease {
    pub request: Request,
    pub external: SocketAddr,
    since: Instant,
    granted: Granted,
}

enum Granted {
    Direct(PortMapping),
    Upnp(Box<Gateway<Tokio>>),
}

impl Lease {
    /// The error says what each protocol has answered.
    pub async fn obtain(request: Request) -> Result<Self, String> {
        let wanted = request.port;
        let pcp = match Self::by_pcp(request, wanted).await {
            Ok(lease) => return Ok(lease),
            Err(error) => error,
        };
        let nat_pmp = match Self::by_nat_pmp(request, wanted).await {
            Ok(lease) => return Ok(lease),
            Err(error) => error,
        };
        let by_upnp = async { Self::by_upnp_at(request, wanted, find_upnp(request).await?).await };
        by_upnp.await.map_err(|upnp| format!("PCP: {pcp}; NAT-PMP: {nat_pmp}; UPnP: {upnp}"))
    }

    /// It also restores a mapping that the router has lost. It keeps to the lease's protocol, since
    /// another may make a second mapping beside the first.
    pub async fn renewed(&self) -> Result<Self, String> {
        let request = self.request;
        let wanted = NonZeroU16::new(self.external.port()).unwrap_or(request.port);
        match &self.granted {
            Granted::Direct(mapping) => match mapping.mapping_type() {
                PortMappingType::Pcp { .. } => Self::by_pcp(request, wanted).await,
                PortMappingType::NatPmp => Self::by_nat_pmp(request, wanted).await,
            },
            Granted::Upnp(gateway) => Self::by_upnp_at(request, wanted, gateway.clone()).await,
        }
    }

    pub fn has_lapsed(&self) -> bool {
        self.since.elapsed() > self.lifetime()
    }

    pub fn protocol(&self) -> &'static str {
        match &self.granted {
            Granted::Direct(mapping) => match mapping.mapping_type() {
                PortMappingType::Pcp { .. } => "PCP",
                PortMappingType::NatPmp => "NAT-PMP",
            },
            Granted::Upnp(_) => "UPnP",
        }
    }

    /// A router may grant less than it was asked for.
    pub fn lifetime(&self) -> Duration {
        let seconds = match &self.granted {
            Granted::Direct(mapping) => mapping.lifetime(),
            Granted::Upnp(_) => LIFETIME_SECONDS,
        };
        Duration::from_secs(seconds.into())
    }

    pub async fn release(&self) -> Result<(), String> {
        let gateway = match &self.granted {
            Granted::Direct(mapping) => {
                return mapping.clone().try_drop().await.map_err(|(error, _)| text(error));
            }
            Granted::Upnp(gateway) => gateway,
        };
        // UPnP deletes by the port alone, which a restarted router may have given to a neighbour.
        let port = self.external.port();
        if upnp_holder(gateway, self.request, port).await == Holder::Other {
            return Ok(());
        }
        match gateway.remove_port(PortMappingProtocol::UDP, port).await {
            Ok(()) | Err(RemovePortError::NoSuchPortMapping) => Ok(()),
            Err(error) => Err(text(error)),
        }
    }

    async fn by_pcp(request: Request, wanted: NonZeroU16) -> Result<Self, String> {
        let Request { router, own, port, nonce } = request;
        let base = pcp::BaseMapRequest::new(router.into(), own, InternetProtocol::Udp, port);
        let mapping =
            pcp::port_mapping(base, Some(nonce), None, options(wanted)).await.map_err(text)?;
        let PortMappingType::Pcp { external_ip, .. } = mapping.mapping_type() else {
            return Err("the answer names no address".into());
        };
        Ok(Self::direct(request, external_ip.to_canonical(), mapping))
    }

    async fn by_nat_pmp(request: Request, wanted: NonZeroU16) -> Result<Self, String> {
        let router = request.router.into();
        let address = natpmp::external_address(router, Some(TIMEOUTS)).await.map_err(text)?;
        let mapping =
            natpmp::port_mapping(router, InternetProtocol::Udp, request.port, options(wanted));
        Ok(Self::direct(request, address.into(), mapping.await.map_err(text)?))
    }

    fn direct(request: Request, address: IpAddr, mapping: PortMapping) -> Self {
        let external = SocketAddr::new(address, mapping.external_port().get());
        Self { request, external, since: Instant::now(), granted: Granted::Direct(mapping) }
    }

    async fn by_upnp_at(
        request: Request,
        wanted: NonZeroU16,
        gateway: Box<Gateway<Tokio>>,
    ) -> Result<Self, String> {
        let address = gateway.get_external_ip().await.map_err(text)?;
        let own = SocketAddr::new(request.own, request.port.get());
        let add = |port| {
            gateway.add_port(PortMappingProtocol::UDP, port, own, LIFETIME_SECONDS, DESCRIPTION)
        };
        // Routers refuse the ports below 1024. The order is fixed, so a restart finds its mapping.
        let first = wanted.get().clamp(1024, u16::MAX - MAX_UPNP_PORTS);
        for port in first..first + MAX_UPNP_PORTS {
            let mut added = add(port).await;
            // Some routers call a renewal a conflict.
            if matches!(added, Err(AddPortError::PortInUse))
                && upnp_holder(&gateway, request, port).await == Holder::Own
            {
                gateway.remove_port(PortMappingProtocol::UDP, port).await.map_err(text)?;
                added = add(port).await;
            }
            match added {
                Ok(()) => {
                    let external = SocketAddr::new(address, port);
                    let granted = Granted::Upnp(gateway);
                    return Ok(Self { request, external, since: Instant::now(), granted });
                }
                Err(AddPortError::PortInUse) => {}
                Err(AddPortError::OnlyPermanentLeasesSupported) => {
                    return Err("the router grants only mappings that never lapse".into());
                }
                Err(error) => return Err(text(error)),
            }
        }
        Err("other machines have the ports that were tried".into())
    }
}

#[derive(PartialEq, Eq)]
enum Holder {
    Own,
    Other,
    Unlisted,
}

/// Who has an external port. A forward that the site's owner has made is another's.
async fn upnp_holder(gateway: &Gateway<Tokio>, request: Request, port: u16) -> Holder {
    for index in 0..MAX_UPNP_ENTRIES {
        let Ok(entry) = gateway.get_generic_port_mapping_entry(index).await else { break };
        if entry.protocol == PortMappingProtocol::UDP && entry.external_port == port {
            let is_own = entry.internal_client == request.own.to_string()
                && entry.port_mapping_description == DESCRIPTION;
            return if is_own { Holder::Own } else { Holder::Other };
        }
    }
    Holder::Unlisted
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

fn options(wanted: NonZeroU16) -> PortMappingOptions {
    PortMappingOptions {
        external_port: Some(wanted),
        lifetime_seconds: Some(LIFETIME_SECONDS),
        timeout_config: Some(TIMEOUTS),
    }
}

/// Some routers answer only a multicast search. Asking the router itself first, from the same port,
/// makes this machine's firewall expect that answer.
async fn find_upnp(request: Request) -> Result<Box<Gateway<Tokio>>, String> {
    let free = UdpSocket::bind((request.own, 0)).and_then(|socket| socket.local_addr());
    let own = free.map_err(text)?;
    let search = |to| {
        let mut options = SearchOptions::default();
        options.bind_addr = own;
        options.broadcast_address = to;
        options.timeout = Some(SSDP_TIMEOUT);
        search_gateway(options)
    };
    let gateway = match search((request.router, SSDP_PORT).into()).await {
        Ok(gateway) => gateway,
        Err(_) => search(SearchOptions::default().broadcast_address).await.map_err(text)?,
    };
    if gateway.addr.ip() != request.router {
        return Err(format!("{} answers, which is not the default router", gateway.addr.ip()));
    }
    Ok(Box::new(gateway))
}
