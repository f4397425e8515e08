//! What the checks of `debug` work with.

use std::net::IpAddr;
use std::time::SystemTime;

use futures::future::join_all;
use identity::Intent;
use model::config::{Config, Provider};
use model::facts::Facts;
use model::health::Outcome;
use model::ledger::Ledger;
use model::{Result, partition};
use net::Http;
use tokio::sync::OnceCell;

use crate::discover::Mode;
use crate::discover::authenticate::authenticate;
use crate::state::ClusterAccess;

/// A probe's outcome. `Err` lets it end early, with the outcome of something that it depends on.
pub type Probed = Result<Outcome, Outcome>;

/// A machine that need not have joined. The calls that several checks depend on are made once.
pub struct DebugContext {
    pub config: Config,
    pub facts: Facts,
    pub ledger: Ledger,
    pub http: Http,
    aws: OnceCell<AwsReplies>,
    authentication: OnceCell<Authentication>,
}

pub struct AwsReplies {
    /// Fails with the first endpoint that does not answer over TLS.
    pub reached: Result<()>,
    /// The clock's offset in seconds, or that it is too far off. `None` if no reply had a date.
    pub clock_offset: Option<Result<i64>>,
}

/// How far the node gets on its way into the cluster.
pub struct Authentication {
    /// How its identity was confirmed. `None` if it has yet to register with SSM.
    pub identity: Result<Option<String>>,
    /// `None` without an identity, or without a client certificate yet.
    pub access: Result<Option<ClusterAccess>>,
}

impl DebugContext {
    pub fn new(config: Config, facts: Facts, ledger: Ledger, http: Http) -> Self {
        Self { config, facts, ledger, http, aws: OnceCell::new(), authentication: OnceCell::new() }
    }

    /// The AWS endpoints that the node calls, or the outcome of a check that has none to look at.
    pub fn aws_hosts(&self) -> Result<Vec<String>, Outcome> {
        let region = &self.config.cluster.region;
        let mut hosts = vec![match &self.config.provider {
            Provider::Token(_) => {
                return Err(Outcome::skip("a bootstrap token needs nothing of AWS"));
            }
            Provider::Ssm(_) => partition::service_host("ssm", region),
            Provider::RolesAnywhere { settings, .. } => {
                partition::service_host("rolesanywhere", &settings.region)
            }
        }];
        hosts.extend(["sts", "eks", "api.ecr"].map(|name| partition::service_host(name, region)));
        Ok(hosts)
    }

    pub async fn aws_replies(&self) -> &AwsReplies {
        let call = async || {
            let hosts = self.aws_hosts().unwrap_or_default();
            let get = |host| self.http.send(self.http.get(&format!("https://{host}/")));
            let replies = join_all(hosts.iter().map(get)).await;
            let mut headers = replies.iter().flatten().map(|reply| reply.headers());
            let date = headers.find_map(|headers| headers.get("date")?.to_str().ok());
            AwsReplies {
                clock_offset: aws::clock_offset(date, SystemTime::now()).transpose(),
                reached: replies.into_iter().try_for_each(|reply| reply.map(drop)),
            }
        };
        self.aws.get_or_init(call).await
    }

    pub async fn authentication(&self) -> &Authentication {
        let attempt = async || match self.confirm_identity().await {
            Ok(Some((identity, confirmation))) => Authentication {
                identity: Ok(Some(confirmation)),
                access: authenticate(&self.http, identity, &self.config, Mode::DryRun).await,
            },
            Ok(None) => Authentication { identity: Ok(None), access: Ok(None) },
            Err(problem) => Authentication { identity: Err(problem), access: Ok(None) },
        };
        self.authentication.get_or_init(attempt).await
    }

    async fn confirm_identity(&self) -> Result<Option<(identity::Identity, String)>> {
        let Self { http, config, facts, ledger, .. } = self;
        let profile = ledger.profile.as_ref();
        let identity = identity::establish_dry_run(http, config, facts, profile, Intent::Unstated)?;
        let Some(identity) = identity else { return Ok(None) };
        let confirmation = if identity.uses_iam() {
            let credentials = identity.credentials().await?;
            let caller = aws::sts::caller(http, &config.cluster.region, &credentials).await?;
            format!("AWS knows this machine as {}", caller.arn)
        } else {
            format!("the node's name is {}", identity.profile().node_name)
        };
        Ok(Some((identity, confirmation)))
    }

    /// The cluster, or the outcome of a check that cannot run without it.
    pub async fn access(&self) -> Result<&ClusterAccess, Outcome> {
        match &self.authentication().await.access {
            Ok(Some(access)) => Ok(access),
            _ => Err(Outcome::skip("it needs identity and access-entry to pass")),
        }
    }

    /// The address that the Node reports, if there is a Node.
    pub async fn node_address(&self) -> Option<IpAddr> {
        self.access().await.ok()?.node()?.address
    }
}
