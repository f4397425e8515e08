use jiff::Timestamp;
use model::Secret;
use serde::{Deserialize, Serialize};

/// A role's temporary credentials. A user's lasting keys have an empty token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub session_token: Secret,
    pub expires: Timestamp,
}

impl Credentials {
    pub(crate) fn for_sdk(&self) -> aws_credential_types::Credentials {
        let token = self.session_token.expose();
        aws_credential_types::Credentials::new(
            &self.access_key_id,
            self.secret_access_key.expose(),
            Some(token.to_owned()).filter(|token| !token.is_empty()),
            None,
            "nodegraft",
        )
    }
}

/// Reads the JSON protocol's timestamps, which are seconds and may have a fraction.
pub(crate) fn epoch_seconds<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Timestamp, D::Error> {
    Timestamp::from_second(f64::deserialize(input)? as i64).map_err(serde::de::Error::custom)
}
