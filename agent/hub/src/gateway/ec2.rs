//! The VPC as EC2's API shows it to the hub's role.

use std::sync::Arc;

use aws::Credentials;
use aws::ec2::{Ec2, RouteTable, Write};
use cluster::overlay_peers::AwsRole;
use model::{Problem, Result};
use tokio::sync::OnceCell;

use super::vpc_routes::{OverlayRoute, Vpc};

#[derive(Clone)]
pub struct Ec2Vpc {
    pub role: Arc<AwsRole>,
    interface: Arc<OnceCell<String>>,
}

impl Ec2Vpc {
    /// Without an `interface`, it is the instance's first.
    pub fn new(role: Arc<AwsRole>, interface: Option<String>) -> Self {
        Self { role, interface: Arc::new(OnceCell::new_with(interface)) }
    }

    pub(crate) fn ec2<'a>(&'a self, credentials: &'a Credentials) -> Ec2<'a> {
        Ec2 { http: &self.role.http, region: &self.role.cluster.region, credentials }
    }
}

impl Vpc for Ec2Vpc {
    fn region(&self) -> &str {
        &self.role.cluster.region
    }

    async fn interface(&self) -> Result<&str> {
        self.interface.get_or_try_init(aws::instance::interface).await.map(String::as_str)
    }

    async fn has_source_destination_check(&self) -> Result<bool> {
        let credentials = self.role.credentials().await?;
        let interface = self.interface().await?;
        let answer = self.ec2(&credentials).checks_source_and_destination(interface).await;
        answer.map_err(|error| match error {
            aws::Error::Refused(refusal) if refusal.code.starts_with("InvalidNetworkInterface") => {
                let fix = "Correct or remove spec.gateway.networkInterfaceId.";
                Problem::new("cannot find the hub's interface", refusal.detail(), fix)
            }
            error => AwsRole::explain(error),
        })
    }

    async fn route_tables(&self, ids: &[String]) -> Result<Vec<RouteTable>> {
        let credentials = self.role.credentials().await?;
        self.ec2(&credentials).route_tables(ids).await.map_err(AwsRole::explain)
    }

    async fn write_route(&self, write: Write, route: &OverlayRoute, dry_run: bool) -> Result<()> {
        let credentials = self.role.credentials().await?;
        let interface = self.interface().await?;
        let ec2 = self.ec2(&credentials);
        let written = ec2.write_route(write, (&route.table, route.cidr), interface, dry_run).await;
        written.map_err(AwsRole::explain)
    }
}
