//! The TLS settings of clients.

use std::sync::Arc;

use model::{Problem, Result};
use rustls::client::WantsClientCert;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};

use crate::proxy::ProxyConfig;

/// The machine's CAs, or Mozilla's where it has none, and the proxy's.
pub fn public_roots(proxy: &ProxyConfig) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
    }
    if let Some(pem) = proxy.ca_pem()? {
        roots.add_parsable_certificates(pki::der_chain(pem));
    }
    Ok(roots)
}

fn builder(roots: RootCertStore) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the provider supports the default versions")
        .with_root_certificates(roots)
}

pub fn trusting(roots: RootCertStore) -> ClientConfig {
    builder(roots).with_no_client_auth()
}

/// With a damaged `client_cert` the client is anonymous, and the API server says so.
pub fn for_cluster(ca: &str, client_cert: Option<&str>) -> Result<ClientConfig> {
    let roots = pki::root_store(ca);
    if roots.is_empty() {
        return Err(Problem::new(
            "cannot use the cluster's CA",
            "it holds no valid certificate",
            "Remove spec.cluster.certificateAuthority, or copy it from `aws eks describe-cluster`.",
        ));
    }
    if let Some(pem) = client_cert
        && let Ok(key) = pki::private_key(pem)
        && let Ok(config) = builder(roots.clone()).with_client_auth_cert(pki::der_chain(pem), key)
    {
        return Ok(config);
    }
    Ok(trusting(roots))
}
