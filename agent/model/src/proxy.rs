//! The HTTP proxy of a closed network, and the destinations that bypass it.

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::cluster::Connection;

/// containerd's copy of a `caFile` that it could not read as it is.
pub const DECODED_CA: &str = "/etc/nodegraft/proxy/ca.pem";

/// Instead of a URL in the configuration, this word says that there is no proxy.
pub(crate) const DIRECT: &str = "direct";

/// The machine itself, its link with the metadata service, and the cluster's own names.
const NEVER_PROXIED: [&str; 7] =
    ["localhost", "127.0.0.1", "127.0.0.0/8", "::1", "169.254.0.0/16", ".svc", ".cluster.local"];

/// The URLs are secrets because they may hold a password.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub https: Option<Secret>,
    pub http: Option<Secret>,
    pub no_proxy: Vec<String>,
    /// More CAs to trust, in PEM.
    pub ca_file: Option<String>,
}

impl Proxy {
    pub const FORMAT: u32 = 1;

    /// From the usual variables, in upper or lower case.
    pub fn from_variables(value: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let set = |name: &str| value(name).filter(|value| !value.trim().is_empty());
        let either = |name: &str| set(name).or_else(|| set(&name.to_lowercase()));
        let url = |name| either(name).or_else(|| either("ALL_PROXY")).map(|url| with_scheme(&url));
        let exempt = either("NO_PROXY").unwrap_or_default();
        let proxy = Self {
            https: url("HTTPS_PROXY").map(Secret::new),
            http: url("HTTP_PROXY").map(Secret::new),
            no_proxy: exempt.split([',', ' ']).filter_map(exemption).collect(),
            ca_file: None,
        };
        if proxy.is_used() { Some(proxy) } else { None }
    }

    pub fn is_used(&self) -> bool {
        self.https.is_some() || self.http.is_some()
    }

    /// Also exempts the networks of the cluster and the overlay, which no proxy can reach.
    #[must_use]
    pub fn bypassing(&self, cluster: &Connection, overlay_cidrs: &[Ipv4Net]) -> Self {
        let networks = [&cluster.service_cidr]
            .into_iter()
            .chain(&cluster.node_networks)
            .chain(&cluster.pod_networks);

        let mut no_proxy = self.no_proxy.clone();
        no_proxy.extend(networks.map(ToString::to_string));
        no_proxy.extend(overlay_cidrs.iter().map(ToString::to_string));
        if !cluster.tunnelled.is_empty() {
            no_proxy.push(cluster.host_and_port().0);
        }
        Self { no_proxy, ..self.clone() }
    }

    /// The value of `NO_PROXY`.
    pub fn exemptions(&self) -> String {
        if self.no_proxy.iter().any(|entry| entry == "*") {
            return "*".into();
        }
        let mut all = NEVER_PROXIED.to_vec();
        for entry in &self.no_proxy {
            if !all.contains(&entry.as_str()) {
                all.push(entry);
            }
        }
        all.join(",")
    }

    /// Each in upper and lower case, since tools disagree on which they read.
    pub fn variables(&self) -> Vec<(String, Secret)> {
        if !self.is_used() {
            return Vec::new();
        }
        let exempt = Some(Secret::new(self.exemptions()));
        let named =
            [("HTTPS_PROXY", &self.https), ("HTTP_PROXY", &self.http), ("NO_PROXY", &exempt)];
        let set = named.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        set.flat_map(|(name, value)| {
            [name.to_owned(), name.to_lowercase()].map(|name| (name, value.clone()))
        })
        .collect()
    }
}

pub(crate) fn with_scheme(url: &str) -> String {
    let url = url.trim();
    if url.contains("://") { url.to_owned() } else { format!("http://{url}") }
}

/// One entry of `NO_PROXY`, in the form that Go, curl and apt all read.
pub(crate) fn exemption(text: &str) -> Option<String> {
    let text = text.trim();
    let text = text.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(text);
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/[]".contains(c));
    if text == "*" || (is_plain && !text.is_empty()) { Some(text.to_owned()) } else { None }
}
