//! Files a CSR, and waits for its signer.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use kube::api::{ObjectMeta, PostParams, WatchEvent, WatchParams};
use model::Result;

use crate::node_client::NodeClient;

const TIMEOUT: Duration = Duration::from_secs(45);

pub enum CsrResult {
    /// Certificates in PEM.
    Issued(String),
    Denied(String),
    Pending,
}

fn result_of(request: CertificateSigningRequest) -> Option<CsrResult> {
    let status = request.status?;
    if let Some(chain) = status.certificate {
        return Some(CsrResult::Issued(String::from_utf8_lossy(&chain.0).into_owned()));
    }
    let refusal = status.conditions?.into_iter().find(|condition| condition.type_ != "Approved")?;
    Some(CsrResult::Denied(refusal.message.unwrap_or(refusal.type_)))
}

impl NodeClient {
    pub async fn request_certificate(&self, signer: &str, pem: &str) -> Result<CsrResult> {
        let request = CertificateSigningRequest {
            // Another node could take a fixed name first.
            metadata: ObjectMeta {
                generate_name: Some("nodegraft-".into()),
                ..ObjectMeta::default()
            },
            spec: CertificateSigningRequestSpec {
                request: ByteString(pem.into()),
                signer_name: signer.into(),
                usages: Some(vec!["digital signature".into(), "client auth".into()]),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        let requests = kube::Api::<CertificateSigningRequest>::all(self.client.clone());
        let options = PostParams::default();
        let filed = self
            .call(&[], || requests.create(&options, &request))
            .await?
            .unwrap_or_default()
            .metadata;
        let name = filed.name.unwrap_or_default();
        let own = WatchParams::default().fields(&format!("metadata.name={name}"));
        let follow = || async {
            // A watch from version 0 would save this request, but Kubernetes 1.34 refuses one on an older etcd.
            let present = requests.get(&name).await?;
            let since = present.metadata.resource_version.clone().unwrap_or_default();
            if let Some(result) = result_of(present) {
                return Ok(result);
            }
            let mut events = requests.watch(&own, &since).await?.boxed();
            while let Some(event) = events.try_next().await? {
                if let WatchEvent::Modified(seen) = event
                    && let Some(result) = result_of(seen)
                {
                    return Ok(result);
                }
            }
            Ok(CsrResult::Pending)
        };
        let result = async {
            loop {
                let attempt = || async { follow().await.map_err(|error| self.explain(error)) };
                match net::retrying(attempt).await {
                    // A watch also ends, with no error, when its server stops.
                    Ok(CsrResult::Pending) => tokio::time::sleep(Duration::from_millis(500)).await,
                    result => return result,
                }
            }
        };
        tokio::time::timeout(TIMEOUT, result).await.unwrap_or(Ok(CsrResult::Pending))
    }
}
