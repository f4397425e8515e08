//! Asks SSM whether this machine's instance has been deregistered.

use aws::ssm::{Instance, is_unknown_instance};
use model::Result;
use model::profile::AuthMethod;

use crate::{Identity, ssm};

impl Identity {
    /// True only on SSM's own word that the instance does not exist. Other providers have no such word.
    pub async fn is_deregistered(&self) -> Result<bool> {
        let id = &self.profile.node_name;
        match self.profile.login {
            AuthMethod::Ssm => ssm::is_deregistered(self.http()?, id).await,
            AuthMethod::SsmAgent => {
                // The agent has the key, so this goes by the credentials that it got last.
                let credentials = self.credentials().await?;
                let instance = Instance { http: self.http()?, region: &self.profile.region, id };
                if instance.ping_status(&credentials).await?.is_some() {
                    return Ok(false);
                }
                // A new instance may not be listed yet either.
                match instance.heartbeat(&credentials, &host::detect::description()).await {
                    Err(error) if is_unknown_instance(&error) => Ok(true),
                    answer => Ok(answer.map(|()| false)?),
                }
            }
            AuthMethod::RolesAnywhere(_) | AuthMethod::Certificate => Ok(false),
        }
    }
}
