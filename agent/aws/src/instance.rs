//! What EC2's metadata service (IMDSv2) knows of the instance that a hub runs on.

use jiff::Timestamp;
use model::{Problem, Result, Secret};
use net::imds::Imds;
use serde::Deserialize;

use crate::Credentials;

pub async fn credentials() -> Result<Credentials> {
    const FIX: &str = "Give the instance a profile with the hub's role, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.";
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Document {
        access_key_id: String,
        secret_access_key: Secret,
        token: Secret,
        expiration: Timestamp,
    }
    let ask = async {
        let metadata = Imds::open().await?;
        let role = metadata.text("iam/security-credentials/").await?;
        let text = metadata.text(&format!("iam/security-credentials/{role}")).await?;
        // The parser's own message is left out, because it can quote a key.
        serde_json::from_str::<Document>(&text).map_err(|_| {
            Problem::new(format!("cannot use the role {role}"), "EC2 has no keys for it", FIX)
        })
    };
    let found = ask
        .await
        .map_err(|problem| problem.during("there are no AWS credentials").fixed_by(FIX))?;
    Ok(Credentials {
        access_key_id: found.access_key_id,
        secret_access_key: found.secret_access_key,
        session_token: found.token,
        expires: found.expiration,
    })
}

/// The ID of the instance's first network interface.
pub async fn interface() -> Result<String> {
    let ask = async {
        let metadata = Imds::open().await?;
        let mac = metadata.text("mac").await?;
        metadata.text(&format!("network/interfaces/macs/{mac}/interface-id")).await
    };
    ask.await.map_err(|problem| {
        let problem = problem.during("cannot tell this machine's network interface");
        problem.fixed_by("Name it in spec.gateway.networkInterfaceId.")
    })
}
