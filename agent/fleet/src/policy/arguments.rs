//! The two ends of a connection, as they are typed.

use std::net::Ipv4Addr;
use std::str::FromStr;

use netpol::pod::Protocol;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Pod { namespace: String, name: String },
    Address(Ipv4Addr),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub target: Target,
    pub port: u16,
    pub protocol: Protocol,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
        };
        match text.split_once('/') {
            Some((namespace, name))
                if is_name(name) && is_name(namespace) && !namespace.contains('.') =>
            {
                Ok(Self::Pod { namespace: namespace.into(), name: name.into() })
            }
            _ => Err("give a pod as NAMESPACE/NAME, or one IPv4 address"),
        }
    }
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (target, port) = text.rsplit_once(':').ok_or("add the port, as in shop/db:5432")?;
        let (port, protocol) = match port.split_once('/') {
            Some((port, protocol)) => (port, Some(protocol)),
            None => (port, None),
        };
        Ok(Self {
            target: target.parse()?,
            port: port
                .parse()
                .ok()
                .filter(|&port| port > 0)
                .ok_or("the port must be a number from 1 to 65535")?,
            protocol: Protocol::parse(protocol).ok_or("the protocol must be tcp, udp or sctp")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_a_pod_or_an_address_with_a_port() {
        let pod = Target::Pod { namespace: "shop".into(), name: "db-0.a".into() };
        let address = Target::Address(Ipv4Addr::new(10, 0, 0, 2));
        for (text, target, port, protocol) in [
            ("shop/db-0.a:5432", pod, 5432, Protocol::Tcp),
            ("10.0.0.2:53/UDP", address, 53, Protocol::Udp),
        ] {
            assert_eq!(text.parse(), Ok(Destination { target, port, protocol }));
        }
        for (text, error) in [
            ("shop/db", "add the port"),
            ("db:80", "NAMESPACE/NAME"),
            ("10.0.0.0/24:80", "one IPv4 address"),
            ("shop/../secrets:80", "NAMESPACE/NAME"),
            ("shop/db:http", "a number"),
            ("shop/db:0", "a number"),
            ("shop/db:80/icmp", "tcp, udp or sctp"),
        ] {
            assert!(text.parse::<Destination>().unwrap_err().contains(error), "{text}");
        }
    }
}
