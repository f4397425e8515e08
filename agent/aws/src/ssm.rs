//! SSM hybrid activations. Registration, role tokens, key rotation and the heartbeat are missing
//! from the public SDK, so they follow the wire format of AWS's own agent.

use std::net::IpAddr;

use aws_lc_rs::encoding::{AsDer, Pkcs8V1Der, PublicKeyX509Der};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{KeyPair, RSA_PSS_SHA256, RsaKeyPair};
use aws_sdk_ssm::types::InstanceInformationStringFilter;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use model::{Problem, Secret};
use net::Http;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::retry::{retrying, retrying_when};
use crate::signing::{self, Scope, crypto_failure};
use crate::transport::{self, json_request, malformed};
use crate::{Credentials, Error, sdk};

/// An instance's RSA key, as base64 of PKCS#8.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct InstanceKey(Secret);

impl InstanceKey {
    pub fn generate() -> Result<Self, Problem> {
        let pair = RsaKeyPair::generate(KeySize::Rsa2048).map_err(crypto_failure)?;
        let der: Pkcs8V1Der<'_> = pair.as_der().map_err(crypto_failure)?;
        Ok(Self(Secret::new(BASE64_STANDARD.encode(der.as_ref()))))
    }

    fn pair(&self) -> Result<RsaKeyPair, Problem> {
        let der = BASE64_STANDARD.decode(self.0.expose()).map_err(crypto_failure)?;
        RsaKeyPair::from_pkcs8(&der).map_err(crypto_failure)
    }

    fn public(&self) -> Result<String, Problem> {
        let der: PublicKeyX509Der<'_> =
            self.pair()?.public_key().as_der().map_err(crypto_failure)?;
        Ok(BASE64_STANDARD.encode(der.as_ref()))
    }

    fn sign(&self, message: &[u8]) -> Result<String, Problem> {
        let pair = self.pair()?;
        let mut signature = vec![0; pair.public_modulus_len()];
        pair.sign(&RSA_PSS_SHA256, &SystemRandom::new(), message, &mut signature)
            .map_err(crypto_failure)?;
        Ok(BASE64_STANDARD.encode(signature))
    }
}

/// Gives the new instance's ID. Every accepted call uses one of the activation's slots, so it is
/// repeated only when SSM says that it did nothing.
pub async fn register(
    http: &Http,
    region: &str,
    activation: (&str, &Secret),
    key: &InstanceKey,
    fingerprint: &str,
) -> Result<String, Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        instance_id: String,
    }
    let (id, code) = activation;
    let body = json!({
        "ActivationId": id,
        "ActivationCode": code.expose(),
        "PublicKey": key.public()?,
        "PublicKeyType": "Rsa",
        "Fingerprint": fingerprint,
    });
    let did_nothing =
        |error: &Error| matches!(error, Error::Refused(refusal) if refusal.is_transient());
    let attempt = || async {
        let request = json_request("ssm", region, "AmazonSSM.RegisterManagedInstance", &body)?;
        transport::send::<Reply>(http, "ssm:RegisterManagedInstance", request).await
    };
    match retrying_when(did_nothing, attempt).await {
        Ok(Reply { instance_id }) if is_instance_id(&instance_id) => Ok(instance_id),
        Ok(_) => Err(Error::Failed(Problem::new(
            "cannot use SSM's reply to the registration",
            "it holds no managed instance ID",
            "Check that no proxy answers in AWS's place.",
        ))),
        Err(Error::Refused(mut refusal)) => {
            refusal.message = refusal.message.replace(code.expose(), "<activation code>");
            Err(Error::Refused(refusal))
        }
        Err(error) => Err(error),
    }
}

/// The ID becomes a node's name and part of a file's.
pub fn is_instance_id(text: &str) -> bool {
    text.strip_prefix("mi-").is_some_and(|rest| {
        (1..=60).contains(&rest.len()) && rest.bytes().all(|b| b.is_ascii_alphanumeric())
    })
}

/// SSM takes only numbers and dots.
fn agent_version(version: &str) -> &str {
    version.split(['-', '+']).next().unwrap_or(version)
}

pub fn is_unknown_instance(error: &Error) -> bool {
    matches!(error, Error::Refused(refusal) if refusal.code == "InvalidInstanceId")
}

/// A registered machine.
pub struct Instance<'a> {
    pub http: &'a Http,
    pub region: &'a str,
    pub id: &'a str,
}

/// What a heartbeat tells SSM about the machine.
pub struct InstanceInformation {
    pub os_name: String,
    pub os_version: String,
    pub hostname: String,
    pub address: Option<IpAddr>,
}

pub struct RoleToken {
    pub credentials: Credentials,
    /// SSM wants the instance to replace its key.
    pub rotate: bool,
}

impl Instance<'_> {
    fn scope(&self) -> Scope<'_> {
        Scope { service: "ssm", region: self.region }
    }

    fn request(&self, action: &str, body: &Value) -> Result<transport::Request, Problem> {
        json_request("ssm", self.region, &action.replace("ssm:", "AmazonSSM."), body)
    }

    async fn call_with_key<T: DeserializeOwned>(
        &self,
        action: &'static str,
        key: &InstanceKey,
        body: Value,
    ) -> Result<T, Error> {
        transport::call(self.http, action, || {
            let request = self.request(action, &body)?;
            // The label says HMAC although the signature is RSA.
            signing::with_key(request, self.scope(), "AWS4-HMAC-SHA256", self.id, |text| {
                key.sign(text)
            })
        })
        .await
    }

    pub async fn role_token(
        &self,
        key: &InstanceKey,
        fingerprint: &str,
    ) -> Result<RoleToken, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Reply {
            access_key_id: String,
            secret_access_key: Secret,
            session_token: Secret,
            #[serde(deserialize_with = "crate::credentials::epoch_seconds")]
            token_expiration_date: Timestamp,
            update_key_pair: Option<bool>,
        }
        let body = json!({"Fingerprint": fingerprint});
        let reply: Reply =
            self.call_with_key("ssm:RequestManagedInstanceRoleToken", key, body).await?;
        let credentials = Credentials {
            access_key_id: reply.access_key_id,
            secret_access_key: reply.secret_access_key,
            session_token: reply.session_token,
            expires: reply.token_expiration_date,
        };
        Ok(RoleToken { credentials, rotate: reply.update_key_pair == Some(true) })
    }

    pub async fn replace_key(&self, old: &InstanceKey, new: &InstanceKey) -> Result<(), Error> {
        let body = json!({"NewPublicKey": new.public()?, "NewPublicKeyType": "Rsa"});
        self.call_with_key::<IgnoredAny>("ssm:UpdateManagedInstancePublicKey", old, body)
            .await
            .map(drop)
    }

    pub async fn heartbeat(
        &self,
        credentials: &Credentials,
        machine: &InstanceInformation,
    ) -> Result<(), Error> {
        const ACTION: &str = "ssm:UpdateInstanceInformation";
        let mut body = json!({
            "InstanceId": self.id,
            "AgentName": "nodegraft",
            "AgentVersion": agent_version(env!("CARGO_PKG_VERSION")),
            "AgentStatus": "Active",
            "PlatformType": "Linux",
            "PlatformName": machine.os_name,
            "PlatformVersion": machine.os_version,
            "ComputerName": machine.hostname,
        });
        if let Some(address) = machine.address {
            body["IPAddress"] = address.to_string().into();
        }
        let signed = || signing::with_role(self.request(ACTION, &body)?, self.scope(), credentials);
        transport::call::<IgnoredAny>(self.http, ACTION, signed).await.map(drop)
    }

    /// `Online`, `ConnectionLost` or `Inactive`, if SSM lists the instance.
    pub async fn ping_status(&self, credentials: &Credentials) -> Result<Option<String>, Error> {
        let client = sdk::client!(aws_sdk_ssm, self.http, self.region, credentials);
        let filter =
            InstanceInformationStringFilter::builder().key("InstanceIds").values(self.id).build();
        let call = client.describe_instance_information().filters(filter.map_err(malformed)?);
        // A page may be empty and still have a successor.
        let first = call.into_paginator().items().send().try_next().await;
        let first = first.map_err(|error| sdk::error("ssm:DescribeInstanceInformation", &error))?;
        Ok(first.and_then(|info| Some(info.ping_status()?.as_str().to_owned())))
    }

    /// Says whether SSM knew the instance.
    pub async fn deregister(&self, credentials: &Credentials) -> Result<bool, Error> {
        let client = sdk::client!(aws_sdk_ssm, self.http, self.region, credentials);
        let attempt = || async {
            let reply = client.deregister_managed_instance().instance_id(self.id).send().await;
            reply.map(drop).map_err(|error| sdk::error("ssm:DeregisterManagedInstance", &error))
        };
        match retrying(attempt).await {
            Err(error) if is_unknown_instance(&error) => Ok(false),
            // AWS's usual role allows it by a tag, and an instance that is gone has none.
            Err(Error::Refused(refusal))
                if refusal.is_denial()
                    && matches!(self.ping_status(credentials).await, Ok(None)) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// For an administrator to run.
    pub fn deregister_command(&self) -> String {
        format!(
            "aws ssm deregister-managed-instance --region {} --instance-id {}",
            self.region, self.id
        )
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_versions_suffix_is_not_sent() {
        let sent = ["0.2.0", "0.2.0-rc.1", "0.2.0+build.5"].map(super::agent_version);
        assert_eq!(sent, ["0.2.0"; 3]);
    }
}
