//! The node's identity. AWS's providers yield a node name and credentials; from those come the
//! Kubernetes token, registry logins and the credentials file. A bootstrap token yields a certificate.

pub mod certificate;
mod choice;
mod credentials_file;
mod deregistration;
mod establish;
mod lease;
mod roles_anywhere;
mod spent;
mod ssm;
pub mod ssm_agent;

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use aws::Credentials;
use host::images::RegistryCredentials;
use host::lock::Lock;
use host::net::Http;
use host::store;
use jiff::Timestamp;
use model::profile::{AuthMethod, Profile};
use model::{Digest, Problem, Result, Secret, paths};
use tokio::sync::Mutex;

pub use self::choice::Intent;
pub use self::establish::{bind_to_machine, establish, foresee, keeps_name};
pub use self::lease::CachedCredentials;
pub use self::roles_anywhere::{Finding, inspect_certificate};
pub use self::spent::SpentActivations;

/// How long a caller that still has valid credentials waits for newer ones.
const GRACE: Duration = Duration::from_secs(3);

pub struct Identity {
    profile: Profile,
    http: OnceLock<Http>,
    /// An identity on trial keeps its credentials here and writes nothing, so that settings which
    /// turn out wrong never disturb a working node.
    trial: Option<Mutex<Option<CachedCredentials>>>,
}

pub struct Token {
    pub bearer: Secret,
    pub expires: Timestamp,
}

impl Identity {
    /// The identity that this machine joined with.
    pub fn saved() -> Result<Self> {
        let profile = saved_profile()?.ok_or_else(|| {
            Problem::new(
                "this machine has no node identity",
                format!("{} does not exist", paths::PROFILE),
                "Join a cluster first: `nodegraft init -c SOURCE`.",
            )
        })?;
        Self::of(profile)
    }

    /// Refuses a profile that was made on another machine.
    pub fn of(profile: Profile) -> Result<Self> {
        choice::same_machine(&profile.node_name, &profile.owner, &host::detect::owner())?;
        Ok(Self { profile, http: OnceLock::new(), trial: None })
    }

    fn on_trial(profile: Profile, http: &Http) -> Self {
        Self { profile, http: http.clone().into(), trial: Some(Mutex::default()) }
    }

    pub fn uses_iam(&self) -> bool {
        self.profile.login != AuthMethod::Certificate
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Made at first use, because most calls of `token` need no network.
    fn http(&self) -> Result<&Http> {
        if let Some(http) = self.http.get() {
            return Ok(http);
        }
        let http = Http::public()?;
        Ok(self.http.get_or_init(|| http))
    }

    /// Changes when credentials would be obtained in another way, as with a renewed certificate.
    fn source(&self) -> Digest {
        match &self.profile.login {
            AuthMethod::Ssm | AuthMethod::SsmAgent | AuthMethod::Certificate => {
                Digest::of(&self.profile.node_name)
            }
            AuthMethod::RolesAnywhere(settings) => roles_anywhere::source(settings),
        }
    }

    /// Asks the provider. The caller holds the lock. The flag says that SSM wants a new key.
    async fn issue(&self) -> Result<(CachedCredentials, bool)> {
        let (source, mut issued) = (self.source(), Timestamp::now());
        let (credentials, rotate) = match &self.profile.login {
            AuthMethod::Ssm => ssm::credentials(self.http()?, &self.profile.node_name).await?,
            AuthMethod::SsmAgent => {
                let shared =
                    ssm_agent::credentials(&self.profile.node_name, self.trial.is_none()).await?;
                issued = shared.1;
                (shared.0, false)
            }
            AuthMethod::RolesAnywhere(settings) => {
                (roles_anywhere::credentials(self.http()?, settings).await?, false)
            }
            AuthMethod::Certificate => {
                return Err(Problem::new(
                    "this node has no AWS credentials",
                    "it has joined with a bootstrap token",
                    format!("It logs in with the certificate in {}.", paths::CLIENT_CERTIFICATE),
                ));
            }
        };
        Ok((
            CachedCredentials {
                node_name: self.profile.node_name.clone(),
                source,
                issued,
                credentials,
            },
            rotate,
        ))
    }

    fn cached(&self) -> Option<CachedCredentials> {
        CachedCredentials::load().filter(|lease| lease.node_name == self.profile.node_name)
    }

    pub fn credentials_until(&self) -> Option<Timestamp> {
        self.cached().map(|lease| lease.credentials.expires)
    }

    /// The file of the Roles Anywhere certificate, and when it or its chain expires.
    pub fn certificate(&self) -> Option<(&str, Timestamp)> {
        let AuthMethod::RolesAnywhere(settings) = &self.profile.login else { return None };
        let path = &settings.certificate_path;
        Some((path, host::probes::first_expiry(Path::new(path))?))
    }

    fn cached_until(
        &self,
        limit: fn(&CachedCredentials) -> Timestamp,
    ) -> Option<CachedCredentials> {
        self.cached().filter(|lease| {
            lease.holds(Timestamp::now(), limit(lease)) && lease.source == self.source()
        })
    }

    /// Saving may fail on a full disk, and the credentials are good all the same.
    fn keep(&self, lease: &CachedCredentials) {
        let published = credentials_file::follow(&self.profile, &lease.credentials);
        for problem in [lease.save(), published].into_iter().filter_map(Result::err) {
            tracing::warn!("{}", problem.one_line());
        }
    }

    /// Credentials for use now. They come from the cache while the service keeps it fresh.
    pub async fn lease(&self) -> Result<CachedCredentials> {
        if let Some(trial) = &self.trial {
            return self.trial_lease(&mut *trial.lock().await).await;
        }
        if let Some(lease) = self.cached_until(CachedCredentials::stale_at) {
            return Ok(lease);
        }
        let refresh = async {
            let _lock = lock().await?;
            if let Some(lease) = self.cached_until(CachedCredentials::stale_at) {
                return Ok(lease);
            }
            let (lease, _) = self.issue().await?;
            self.keep(&lease);
            Ok(lease)
        };
        let left = |lease: &CachedCredentials| {
            Duration::try_from(lease.credentials.expires.duration_since(Timestamp::now())).ok()
        };
        match self.cached().filter(|lease| left(lease).is_some_and(|left| left > GRACE)) {
            None => refresh.await,
            Some(old) => match tokio::time::timeout(GRACE, refresh).await {
                Ok(Ok(lease)) => Ok(lease),
                _ => Ok(old),
            },
        }
    }

    async fn trial_lease(&self, held: &mut Option<CachedCredentials>) -> Result<CachedCredentials> {
        if let Some(lease) =
            held.clone().filter(|lease| lease.holds(Timestamp::now(), lease.renew_at()))
        {
            return Ok(lease);
        }
        // The service may be rotating the SSM key.
        let _lock = if self.profile.login == AuthMethod::Ssm { Some(lock().await?) } else { None };
        Ok(held.insert(self.issue().await?.0).clone())
    }

    pub async fn credentials(&self) -> Result<Credentials> {
        Ok(self.lease().await?.credentials)
    }

    /// Fills the cache from a trial that has passed, so that kubelet's first token needs no call.
    pub async fn share_credentials(&self) -> Result<()> {
        if !self.uses_iam() {
            return Ok(());
        }
        let lease = self.lease().await?;
        let _lock = lock().await?;
        let lease = match self.cached_until(CachedCredentials::stale_at) {
            Some(cached) => cached,
            None => lease.save().map(|()| lease)?,
        };
        credentials_file::follow(&self.profile, &lease.credentials)
    }

    /// For a file that nodeadm's helper wrote, whose old credentials nobody will want back.
    pub async fn take_over_credentials_file(&self) -> Result<()> {
        self.share_credentials().await?;
        host::files::remove(&credentials_file::copy())
    }

    /// The service's duty: new credentials at half life, and a new SSM key when SSM asks for one.
    /// Gives the lease in force and whether it is new.
    pub async fn renew(&self) -> Result<(CachedCredentials, bool)> {
        let _lock = lock().await?;
        if self.profile.login == AuthMethod::Ssm
            && let Err(problem) = ssm::mend(&self.profile.node_name)
        {
            tracing::debug!("{}", problem.one_line());
        }
        if let Some(lease) = self.cached_until(CachedCredentials::renew_at) {
            credentials_file::follow(&self.profile, &lease.credentials)?;
            return Ok((lease, false));
        }
        let (lease, rotate) = self.issue().await?;
        // The SSM agent renews in its own time.
        if self.cached().is_some_and(|cached| cached.issued == lease.issued) {
            return Ok((lease, false));
        }
        self.keep(&lease);
        if rotate && let Err(problem) = ssm::rotate(self.http()?, &self.profile.node_name).await {
            tracing::warn!("{}", problem.during("cannot rotate the SSM key yet").one_line());
        }
        Ok((lease, true))
    }

    /// Tells SSM that the machine is alive. The SSM agent does that itself.
    pub async fn heartbeat(&self, report_status: bool) -> Result<()> {
        if self.profile.login != AuthMethod::Ssm {
            return Ok(());
        }
        ssm::heartbeat(
            self.http()?,
            &self.profile.node_name,
            &self.credentials().await?,
            report_status,
        )
        .await
    }

    pub async fn token(&self) -> Result<Token> {
        let (lease, now) = (self.lease().await?, Timestamp::now());
        let bearer = aws::sts::eks_token(
            &self.profile.cluster,
            &self.profile.region,
            &lease.credentials,
            now,
        )?;
        Ok(Token { bearer, expires: lease.token_expiry(now) })
    }

    pub async fn registry_login(&self, region: &str) -> Result<(RegistryCredentials, Timestamp)> {
        Ok(aws::ecr::login(self.http()?, region, &self.credentials().await?).await?)
    }
}

/// Ends this machine's SSM registrations, whether or not it ever joined with them.
pub async fn deregister(http: &Http) -> Result<()> {
    let _lock = lock().await?;
    let cached =
        CachedCredentials::load().filter(|lease| lease.holds(Timestamp::now(), lease.stale_at()));
    ssm::deregister(http, cached).await?;
    ssm_agent::deregister(http).await
}

/// Fails only where the saved identity is known to be another machine's.
pub fn check_is_no_clone() -> Result<()> {
    match saved_profile() {
        Ok(Some(profile)) => Identity::of(profile).map(drop),
        Ok(None) | Err(_) => Ok(()),
    }
}

/// Puts the shared credentials file back as it was.
pub async fn withdraw_credentials() -> Result<()> {
    let _lock = lock().await?;
    credentials_file::withdraw()
}

fn saved_profile() -> Result<Option<Profile>> {
    store::load(Path::new(paths::PROFILE), Profile::FORMAT)
}

/// Covers the cache and the SSM key. It is apart from the converge lock, so a token never waits for
/// a pass.
async fn lock() -> Result<Lock> {
    Lock::acquire(Path::new("/run/nodegraft/credentials.lock"), "nodegraft", |_| {}).await
}
