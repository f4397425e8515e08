//! The hub in its AWS account: its role's credentials, its cluster and its network interface.

use std::sync::Arc;

use aws::Credentials;
use aws::ec2::Ec2;
use cluster::overlay_peers::AwsRole;
use model::config::HubConfig;
use model::{Problem, Result};
use tokio::sync::OnceCell;

pub struct Account {
    pub role: Arc<AwsRole>,
    interface: OnceCell<String>,
}

pub fn explain(error: aws::Error) -> Problem {
    AwsRole::explain(error)
}

impl Account {
    /// `None` unless the configuration names an EKS cluster.
    pub fn of(config: &HubConfig) -> Result<Option<Arc<Self>>> {
        let interface = OnceCell::new_with(config.interface.clone());
        Ok(AwsRole::of(config, &host::proxy::saved())?
            .map(|role| Arc::new(Self { role, interface })))
    }

    pub async fn interface(&self) -> Result<&str> {
        self.interface.get_or_try_init(aws::instance::interface).await.map(String::as_str)
    }

    pub fn ec2<'a>(&'a self, credentials: &'a Credentials) -> Ec2<'a> {
        Ec2 { http: &self.role.http, region: &self.role.cluster.region, credentials }
    }

    pub async fn checks_source_and_destination(&self) -> Result<bool> {
        let (credentials, interface) = (self.role.credentials().await?, self.interface().await?);
        let answer = self.ec2(&credentials).checks_source_and_destination(interface).await;
        answer.map_err(|error| match error {
            aws::Error::Refused(refusal) if refusal.code.starts_with("InvalidNetworkInterface") => {
                let fix = "Correct or remove spec.gateway.networkInterfaceId.";
                Problem::new("cannot find the hub's interface", refusal.detail(), fix)
            }
            error => explain(error),
        })
    }
}
