//! The Secret that holds the overlay's CA. Each hub keeps a copy, and puts the Secret back if it goes.

use std::time::Duration;

use cluster::api_error::is_conflict;
use cluster::failure_log::FailureLog;
use cluster::overlay_peers::{NAMESPACE, explain};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use model::health::Check;
use model::{Problem, Result};
use tokio::time::{Instant, sleep};

use super::ca::{CaKeys, SECRET};
use super::state_dir::StateDir;

/// The copy's name in the state directory.
const CA_FILE: &str = "ca.json";
const RESTORED_AT: &str = "nodegraft.io/restored-at";
const RESYNC: Duration = Duration::from_secs(5);
/// For how long `hub check` warns that the Secret had been missing.
const WARN_FOR: SignedDuration = SignedDuration::from_hours(24);

pub struct CaSecret {
    api: Api<Secret>,
    state_dir: StateDir,
}

fn keys_in(secret: &Secret) -> CaKeys {
    let text = |key: &str| {
        let bytes = secret.data.as_ref().and_then(|data| data.get(key));
        bytes.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
    };
    CaKeys { certificate: text("tls.crt"), key: model::Secret::new(text("tls.key")) }
}

fn replaced() -> Problem {
    Problem::new(
        format!("the Secret {NAMESPACE}/{SECRET} has been replaced"),
        "it holds another CA than this hub's",
        "Delete it to have a running hub put its own back. Or restart the hub to take up the new one, and every node enrols again.",
    )
}

impl CaSecret {
    pub fn new(client: kube::Client, state_dir: StateDir) -> Self {
        Self { api: Api::namespaced(client, NAMESPACE), state_dir }
    }

    async fn get(&self) -> Result<Option<Secret>> {
        self.api.get_opt(SECRET).await.map_err(explain)
    }

    /// Says whether it came before any other replica.
    async fn create(&self, keys: &CaKeys, mut metadata: ObjectMeta) -> Result<bool> {
        metadata.name = Some(SECRET.into());
        let data = [("tls.crt", keys.certificate.as_str()), ("tls.key", keys.key.expose())];
        let secret = Secret {
            metadata,
            type_: Some("kubernetes.io/tls".into()),
            string_data: Some(data.map(|(key, text)| (key.into(), text.into())).into()),
            ..Secret::default()
        };
        match self.api.create(&PostParams::default(), &secret).await {
            Err(error) if is_conflict(&error) => Ok(false),
            created => created.map(|_| true).map_err(explain),
        }
    }

    async fn restore(&self, keys: &CaKeys) -> Result<()> {
        self.state_dir.check_cluster().await?;
        let annotations = Some([(RESTORED_AT.into(), format!("{:.0}", Timestamp::now()))].into());
        if self.create(keys, ObjectMeta { annotations, ..ObjectMeta::default() }).await? {
            tracing::warn!("the Secret {NAMESPACE}/{SECRET} was missing, and has been put back");
        }
        Ok(())
    }

    /// A new CA cuts off every node, so other replicas get time to put the old one back.
    pub async fn obtain(&self, has_run_before: impl AsyncFn() -> Result<bool>) -> Result<CaKeys> {
        let began = Instant::now();
        loop {
            if let Some(secret) = self.get().await? {
                return Ok(keys_in(&secret));
            }
            if let Some(copy) = self.state_dir.load(CA_FILE) {
                self.restore(&copy).await?;
            } else if began.elapsed() < 3 * RESYNC && has_run_before().await? {
                sleep(Duration::from_secs(1)).await;
            } else {
                self.create(&CaKeys::generate()?, ObjectMeta::default()).await?;
            }
        }
    }

    /// The copy that this displaces may be the last of the CA that nodes still trust.
    pub fn keep_copy(&self, keys: &CaKeys) {
        match self.state_dir.save_keeping_earlier(CA_FILE, keys) {
            Ok(None) => {}
            Ok(Some(kept)) => tracing::warn!(
                "the cluster has another CA than this hub had, whose copy is now {}",
                kept.display()
            ),
            Err(problem) => tracing::warn!("{}", problem.one_line()),
        }
    }

    pub async fn guard(&self, keys: &CaKeys) {
        let mut failures = FailureLog::default();
        let mut knew_cluster = self.state_dir.knows_cluster();
        loop {
            sleep(RESYNC).await;
            if !knew_cluster && self.state_dir.knows_cluster() {
                knew_cluster = true;
                self.keep_copy(keys);
            }
            let outcome = match self.get().await {
                Ok(None) => self.restore(keys).await,
                Ok(Some(secret)) if keys_in(&secret) != *keys => Err(replaced()),
                // The records' watch reports an API server that is away.
                Ok(Some(_)) | Err(_) => Ok(()),
            };
            failures.report(outcome);
        }
    }

    /// `is_in_use` once a hub has run in this cluster.
    pub async fn check(&self, is_in_use: bool) -> Check {
        const NAME: &str = "ca-secret";
        let copy = self.state_dir.load::<CaKeys>(CA_FILE);
        let secret = match self.get().await {
            Ok(Some(secret)) => secret,
            Ok(None) if copy.is_none() && !is_in_use => {
                return Check::new(NAME, Ok("the first hub to start creates it".into()));
            }
            Ok(None) => {
                let missing = Problem::new(
                    format!("the Secret {NAMESPACE}/{SECRET} is missing"),
                    "it holds the CA that every node trusts",
                    "Start a hub that has run before, which puts it back. Any other makes a new CA, and every node enrols again.",
                );
                return Check::new(NAME, Err(missing));
            }
            Err(problem) => return Check::new(NAME, Err(problem)),
        };
        if copy.is_some_and(|copy| copy != keys_in(&secret)) {
            return Check::new(NAME, Err(replaced()));
        }
        let restored = secret.annotations().get(RESTORED_AT);
        match restored.and_then(|at| at.parse::<Timestamp>().ok()) {
            Some(at) if Timestamp::now().duration_since(at) < WARN_FOR => {
                let notice = Problem::new(
                    format!("the Secret {NAMESPACE}/{SECRET} had been deleted"),
                    format!("a hub put it back at {at}"),
                    "Find what deleted it. The nodes have noticed nothing.",
                );
                Check::advisory(NAME, Err(notice))
            }
            _ => Check::new(NAME, Ok(format!("{NAMESPACE}/{SECRET} holds the overlay's CA"))),
        }
    }
}
