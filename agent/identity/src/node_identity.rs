//! A node's identity, and the credentials that come from it.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use artifacts::registry::RegistryCredentials;
use artifacts::store;
use aws::Credentials;
use aws::ssm::{Instance, is_unknown_instance};
use jiff::Timestamp;
use model::profile::{AuthMethod, Profile};
use model::{Digest, Problem, Result, Secret, paths};
use net::{Http, ProxyConfig};
use tokio::sync::Mutex;

use crate::cache::CachedCredentials;
use crate::{choice, credentials_file, lock, roles_anywhere, ssm, ssm_agent};

/// How long a caller that still has valid credentials waits for newer ones.
const GRACE: Duration = Duration::from_secs(3);

pub struct Identity {
    profile: Profile,
    proxy: ProxyConfig,
    http: OnceLock<Http>,
    /// A provisional identity keeps its credentials here and writes nothing, so that settings which
    /// turn out wrong never disturb a working node.
    provisional: Option<Mutex<Option<CachedCredentials>>>,
    /// This very command has registered it.
    is_new: bool,
}

pub struct Token {
    pub bearer: Secret,
    pub expires: Timestamp,
}

impl Identity {
    /// The identity that this machine joined with, and the proxy that it has saved.
    pub fn saved() -> Result<Self> {
        let profile = saved_profile()?.ok_or_else(|| {
            Problem::new(
                "this machine has no node identity",
                format!("{} does not exist", paths::PROFILE),
                "Join a cluster first: `nodegraft init -c SOURCE`.",
            )
        })?;
        Self::of(profile, &host::proxy::saved())
    }

    /// Refuses a profile that was made on another machine.
    pub fn of(profile: Profile, proxy: &ProxyConfig) -> Result<Self> {
        check_owner(&profile)?;
        Ok(Self {
            profile,
            proxy: proxy.clone(),
            http: OnceLock::new(),
            provisional: None,
            is_new: false,
        })
    }

    pub(crate) fn provisional(profile: Profile, http: &Http, is_new: bool) -> Self {
        Self {
            profile,
            proxy: http.proxy().clone(),
            http: http.clone().into(),
            provisional: Some(Mutex::default()),
            is_new,
        }
    }

    pub fn uses_iam(&self) -> bool {
        self.profile.auth_method != AuthMethod::Certificate
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn proxy(&self) -> &ProxyConfig {
        &self.proxy
    }

    /// Made at first use, because most calls of `token` need no network.
    fn http(&self) -> Result<&Http> {
        if let Some(http) = self.http.get() {
            return Ok(http);
        }
        let http = Http::public(&self.proxy)?;
        Ok(self.http.get_or_init(|| http))
    }

    /// Changes when credentials would be obtained differently, as with a renewed certificate.
    fn source(&self) -> Digest {
        match &self.profile.auth_method {
            AuthMethod::Ssm | AuthMethod::SsmAgent | AuthMethod::Certificate => {
                Digest::of(&self.profile.node_name)
            }
            AuthMethod::RolesAnywhere(settings) => roles_anywhere::source(settings),
        }
    }

    /// Asks the provider. The caller holds the lock. The flag says that SSM wants a new key.
    async fn issue(&self) -> Result<(CachedCredentials, bool)> {
        let source = self.source();
        let mut issued = Timestamp::now();
        let (credentials, rotate) = match &self.profile.auth_method {
            AuthMethod::Ssm => {
                ssm::credentials(self.http()?, &self.profile.node_name, self.is_new).await?
            }
            AuthMethod::SsmAgent => {
                let (credentials, retrieved_at) =
                    ssm_agent::credentials(&self.profile.node_name, self.provisional.is_none())
                        .await?;
                issued = retrieved_at;
                (credentials, false)
            }
            AuthMethod::RolesAnywhere(settings) => {
                (roles_anywhere::credentials(self.http()?, settings).await?, false)
            }
            AuthMethod::Certificate => {
                return Err(Problem::new(
                    "this node has no AWS credentials",
                    "it has joined with a bootstrap token",
                    format!(
                        "It authenticates with the certificate in {}.",
                        paths::CLIENT_CERTIFICATE
                    ),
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
        CachedCredentials::load().filter(|cached| cached.node_name == self.profile.node_name)
    }

    pub fn credentials_until(&self) -> Option<Timestamp> {
        self.cached().map(|cached| cached.credentials.expires)
    }

    /// The file of the Roles Anywhere certificate, and when it or its chain expires.
    pub fn certificate(&self) -> Option<(&str, Timestamp)> {
        let AuthMethod::RolesAnywhere(settings) = &self.profile.auth_method else { return None };
        let path = &settings.certificate_path;
        Some((path, host::certificates::first_expiry(Path::new(path))?))
    }

    fn cached_until(
        &self,
        limit: fn(&CachedCredentials) -> Timestamp,
    ) -> Option<CachedCredentials> {
        self.cached().filter(|cached| {
            cached.holds(Timestamp::now(), limit(cached)) && cached.source == self.source()
        })
    }

    /// Saving may fail on a full disk, and the credentials are good all the same.
    fn save_and_publish(&self, cached: &CachedCredentials) {
        let published = credentials_file::follow(&self.profile, &cached.credentials);
        for problem in [cached.save(), published].into_iter().filter_map(Result::err) {
            tracing::warn!("{}", problem.one_line());
        }
    }

    /// Credentials for use now. They come from the cache while the daemon keeps it fresh.
    async fn current(&self) -> Result<CachedCredentials> {
        if let Some(provisional) = &self.provisional {
            return self.provisional_credentials(&mut *provisional.lock().await).await;
        }
        if let Some(cached) = self.cached_until(CachedCredentials::stale_at) {
            return Ok(cached);
        }
        let refresh = async {
            let _lock = lock::acquire().await?;
            if let Some(cached) = self.cached_until(CachedCredentials::stale_at) {
                return Ok(cached);
            }
            let (cached, _) = self.issue().await?;
            self.save_and_publish(&cached);
            Ok(cached)
        };
        let left = |cached: &CachedCredentials| {
            Duration::try_from(cached.credentials.expires.duration_since(Timestamp::now())).ok()
        };
        match self.cached().filter(|cached| left(cached).is_some_and(|left| left > GRACE)) {
            None => refresh.await,
            Some(old) => match tokio::time::timeout(GRACE, refresh).await {
                Ok(Ok(cached)) => Ok(cached),
                _ => Ok(old),
            },
        }
    }

    async fn provisional_credentials(
        &self,
        held: &mut Option<CachedCredentials>,
    ) -> Result<CachedCredentials> {
        if let Some(cached) =
            held.clone().filter(|cached| cached.holds(Timestamp::now(), cached.renew_at()))
        {
            return Ok(cached);
        }
        // The daemon may be rotating the SSM key.
        let _lock = if self.profile.auth_method == AuthMethod::Ssm {
            Some(lock::acquire().await?)
        } else {
            None
        };
        Ok(held.insert(self.issue().await?.0).clone())
    }

    pub async fn credentials(&self) -> Result<Credentials> {
        Ok(self.current().await?.credentials)
    }

    /// Fills the cache from a provisional identity that the cluster has accepted, so that kubelet's first token needs no call.
    pub async fn share_credentials(&self) -> Result<()> {
        if !self.uses_iam() {
            return Ok(());
        }
        let cached = self.current().await?;
        let _lock = lock::acquire().await?;
        let cached = match self.cached_until(CachedCredentials::stale_at) {
            Some(earlier) => earlier,
            None => {
                cached.save()?;
                cached
            }
        };
        credentials_file::follow(&self.profile, &cached.credentials)
    }

    /// For a file that nodeadm's helper wrote, whose old credentials nobody will want back.
    pub async fn take_over_credentials_file(&self) -> Result<()> {
        self.share_credentials().await?;
        artifacts::files::remove(&credentials_file::copy())
    }

    /// The daemon's duty: new credentials at half life, and a new SSM key when SSM asks for one.
    /// Gives the credentials in force, and whether they are new.
    pub async fn renew(&self) -> Result<(CachedCredentials, bool)> {
        let _lock = lock::acquire().await?;
        if self.profile.auth_method == AuthMethod::Ssm
            && let Err(problem) = ssm::restore_copies(&self.profile.node_name)
        {
            tracing::debug!("{}", problem.one_line());
        }
        if let Some(cached) = self.cached_until(CachedCredentials::renew_at) {
            credentials_file::follow(&self.profile, &cached.credentials)?;
            return Ok((cached, false));
        }
        let (issued, rotate) = self.issue().await?;
        // The SSM agent renews in its own time.
        if self.cached().is_some_and(|cached| cached.issued == issued.issued) {
            return Ok((issued, false));
        }
        self.save_and_publish(&issued);
        if rotate && let Err(problem) = ssm::rotate(self.http()?, &self.profile.node_name).await {
            tracing::warn!("{}", problem.during("cannot rotate the SSM key yet").one_line());
        }
        Ok((issued, true))
    }

    /// Tells SSM that the machine is alive. The SSM agent does that itself.
    pub async fn heartbeat(&self, report_status: bool) -> Result<()> {
        if self.profile.auth_method != AuthMethod::Ssm {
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
        let cached = self.current().await?;
        let now = Timestamp::now();
        let bearer = aws::sts::eks_token(
            &self.profile.cluster,
            &self.profile.region,
            &cached.credentials,
            now,
        )?;
        Ok(Token { bearer, expires: cached.token_expiry(now) })
    }

    /// With the time at which they expire.
    pub async fn registry_credentials(
        &self,
        region: &str,
    ) -> Result<(RegistryCredentials, Timestamp)> {
        let aws::ecr::Authorization { username, password, expires } =
            aws::ecr::authorize(self.http()?, region, &self.credentials().await?).await?;
        Ok((RegistryCredentials { username, password }, expires))
    }

    /// True only if SSM says that the instance does not exist. Other providers cannot be asked.
    pub async fn is_deregistered(&self) -> Result<bool> {
        let id = &self.profile.node_name;
        match self.profile.auth_method {
            AuthMethod::Ssm => ssm::is_deregistered(self.http()?, id).await,
            AuthMethod::SsmAgent => {
                // The agent has the key, so this goes by the credentials that it got last.
                let credentials = self.credentials().await?;
                let instance = Instance { http: self.http()?, region: &self.profile.region, id };
                if instance.ping_status(&credentials).await?.is_some() {
                    return Ok(false);
                }
                // A new instance may not be listed yet either.
                match instance.heartbeat(&credentials, &ssm::instance_information()).await {
                    Err(error) if is_unknown_instance(&error) => Ok(true),
                    answer => Ok(answer.map(|()| false)?),
                }
            }
            AuthMethod::RolesAnywhere(_) | AuthMethod::Certificate => Ok(false),
        }
    }
}

/// Fails only where the saved identity is known to be another machine's.
pub fn check_is_no_clone() -> Result<()> {
    match saved_profile() {
        Ok(Some(profile)) => check_owner(&profile),
        Ok(None) | Err(_) => Ok(()),
    }
}

fn check_owner(profile: &Profile) -> Result<()> {
    choice::same_machine(&profile.node_name, &profile.owner, &host::detect::machine_identity())
}

pub(crate) fn saved_profile() -> Result<Option<Profile>> {
    store::load(Path::new(paths::PROFILE), Profile::FORMAT)
}
