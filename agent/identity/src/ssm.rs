//! The SSM provider: a registration on disk, and the key that proves it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::store::Stored;
use artifacts::{blocking, files, store};
use aws::ssm::{Instance, InstanceInformation, InstanceKey, RoleToken};
use aws::{Credentials, Error};
use model::config::{self, Activation};
use model::profile::MachineIdentity;
use model::{Problem, Result, Secret, paths};
use net::Http;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::cache::CachedCredentials;
use crate::lock;

const FORMAT: u32 = 1;
/// Each registration is in both, since a lost key cannot be replaced.
const FOLDERS: [&str; 2] = [paths::IDENTITY_DIR, "/var/lib/nodegraft/spare"];
/// SSM may not know an instance for some seconds after it has registered it.
const NEW_INSTANCE_TIMEOUT: Duration = Duration::from_secs(60);

/// One file for each registration. An earlier one is never deleted: it may be all that is left of
/// the identity of the machine that this one was cloned from.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub instance_id: String,
    #[serde(flatten)]
    pub owner: MachineIdentity,
    pub activation_id: String,
    /// Counts this machine's registrations.
    sequence: u32,
    region: String,
    fingerprint: String,
    key: InstanceKey,
    /// Saved before it is uploaded. While it is here, SSM holds one of the two keys.
    next_key: Option<InstanceKey>,
}

impl Registration {
    fn paths(instance_id: &str) -> [PathBuf; 2] {
        FOLDERS.map(|folder| Path::new(folder).join(format!("ssm-{instance_id}.json")))
    }

    fn load(instance_id: &str) -> Result<Self> {
        let [path, spare] = Self::paths(instance_id);
        let state = match store::inspect(&path, FORMAT)? {
            Stored::Found(registration) => return Ok(registration),
            Stored::Damaged(_) | Stored::UnknownSchema(_) => "is damaged",
            Stored::Missing => "does not exist",
        };
        let problem = Problem::new(
            format!("the SSM key of {instance_id} is gone"),
            format!("{} {state}, and its spare cannot be read either", path.display()),
            "Restore it from a backup, or register anew with `nodegraft init -c FILE --new-identity`.",
        );
        store::load(&spare, FORMAT).ok().flatten().ok_or(problem)
    }

    /// Writes only the copies that differ.
    fn save(&self) -> Result<()> {
        for (folder, path) in FOLDERS.iter().zip(Self::paths(&self.instance_id)) {
            if store::load::<Self>(&path, FORMAT).ok().flatten().as_ref() != Some(self) {
                files::make_directory(Path::new(folder), 0o700)?;
                store::save(&path, FORMAT, self)?;
            }
        }
        Ok(())
    }

    fn ids() -> BTreeSet<String> {
        let id = |path: PathBuf| {
            Some(
                path.file_name()?.to_str()?.strip_prefix("ssm-")?.strip_suffix(".json")?.to_owned(),
            )
        };
        let found = FOLDERS.iter().flat_map(|folder| files::list(Path::new(folder)));
        found.filter_map(id).collect()
    }

    /// Those that can be read.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::ids().into_iter().filter_map(|id| Self::load(&id).ok())
    }

    pub fn latest() -> Option<Self> {
        Self::all().max_by_key(|registration| registration.sequence)
    }

    pub fn check_none_is_lost() -> Result<()> {
        Self::ids().iter().try_for_each(|id| Self::load(id).map(drop))
    }

    async fn role_token(&self, http: &Http) -> Result<RoleToken, Error> {
        let instance = self.instance(http);
        match (instance.role_token(&self.key, &self.fingerprint).await, &self.next_key) {
            (Err(Error::Refused(refusal)), Some(next)) if !refusal.is_transient() => {
                instance.role_token(next, &self.fingerprint).await
            }
            (first, _) => first,
        }
    }

    fn instance<'a>(&'a self, http: &'a Http) -> Instance<'a> {
        Instance { http, region: &self.region, id: &self.instance_id }
    }
}

pub async fn register(
    http: &Http,
    region: &str,
    activation: &Activation,
    machine: &MachineIdentity,
) -> Result<String> {
    let code = code(activation)?;
    files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
    let sequence = Registration::latest().map_or(1, |earlier| earlier.sequence + 1);
    let key = blocking(InstanceKey::generate).await?;
    let fingerprint = uuid::Uuid::new_v4().to_string();
    // A slot is spent only when there is room for the key.
    drop(files::Staged::bytes(&Registration::paths("trial")[0], 0o600, &[0; 16384])?);
    let reply = aws::ssm::register(http, region, (&activation.id, &code), &key, &fingerprint).await;
    let registration = Registration {
        instance_id: reply.map_err(|error| explain_registration(error, activation, region))?,
        owner: machine.clone(),
        sequence,
        region: region.to_owned(),
        activation_id: activation.id.clone(),
        fingerprint,
        key,
        next_key: None,
    };
    if let Err(problem) = registration.save() {
        // Nobody could ever use or find this instance again.
        let instance = registration.instance(http);
        if let Ok(token) = instance.role_token(&registration.key, &registration.fingerprint).await {
            let _ = instance.deregister(&token.credentials).await;
        }
        return Err(problem.during("cannot save the SSM registration"));
    }
    tracing::info!("registered with SSM as {}", registration.instance_id);
    Ok(registration.instance_id)
}

pub fn code(activation: &Activation) -> Result<Secret> {
    if activation.has_lost_its_code() {
        return Err(Problem::new(
            "cannot register with SSM",
            "the activation code was removed from this configuration after its use",
            "Run the command again with -c FILE, naming a configuration that has an activation code.",
        ));
    }
    artifacts::source::credential(&activation.code, "activation code", config::activation_code)
}

fn explain_registration(error: Error, activation: &Activation, region: &str) -> Problem {
    let Error::Refused(refusal) = &error else { return error.into() };
    explain_activation(&refusal.code, &refusal.detail(), activation, region)
        .unwrap_or_else(|| error.into())
}

/// `None` unless SSM's error `code` is about the activation.
pub fn explain_activation(
    code: &str,
    detail: &str,
    activation: &Activation,
    region: &str,
) -> Option<Problem> {
    let create = format!(
        "`aws ssm create-activation --region {region} --iam-role NODE_ROLE --tags Key=EKSClusterARN,Value=CLUSTER_ARN`"
    );
    let (cause, fix) = match code {
        "ActivationExpired" => (
            "the activation has expired; by default one lasts 24 hours".to_owned(),
            format!("Create a new one with {create}, and put its ID and code in spec.hybrid.ssm."),
        ),
        "RegistrationLimitExceeded" => (
            "the activation is used up: it has reached its registration limit".to_owned(),
            format!("Create a new one with {create} and a higher --registration-limit."),
        ),
        "InvalidActivation" | "InvalidActivationId" => (
            format!("SSM in the region {region} knows no activation with this ID and code"),
            format!(
                "Check both values. An activation works only in its own region, so make it with {create}."
            ),
        ),
        _ => return None,
    };
    let what = format!("cannot register with the SSM activation {}", activation.id);
    Some(Problem::new(what, format!("{cause} ({detail})"), fix))
}

/// Goes on with a registration, and binds it to this machine if the user has detail to keep it.
pub async fn reuse(
    instance_id: &str,
    activation: &Activation,
    machine: &MachineIdentity,
) -> Result<()> {
    let _lock = lock::acquire().await?;
    let mut registration = Registration::load(instance_id)?;
    if registration.activation_id != activation.id {
        tracing::info!(
            "keeping the SSM identity {instance_id}; the new activation is used only with --new-identity"
        );
    }
    registration.owner = machine.clone();
    registration.save()
}

/// Writes a copy that is lost or damaged anew from the other. The caller holds the lock.
pub fn restore_copies(instance_id: &str) -> Result<()> {
    Registration::load(instance_id)?.save()
}

/// Deregisters every instance that this machine has registered. The caller holds the lock.
pub async fn deregister(http: &Http, cached: Option<CachedCredentials>) -> Result<()> {
    for id in &Registration::ids() {
        let Ok(registration) = Registration::load(id) else {
            tracing::warn!(
                "{id} stays registered, because its key is gone. Run `nodegraft remove --node {id}` on a workstation."
            );
            continue;
        };
        let credentials = async {
            // After a deregistration whose reply was lost, the key gets no new credentials.
            match cached.clone().filter(|cached| cached.node_name == *id) {
                Some(cached) => Ok(cached.credentials),
                None => Ok(registration.role_token(http).await?.credentials),
            }
        };
        end(registration.instance(http), &registration.owner, credentials).await?;
    }
    Ok(())
}

/// Deregisters an instance unless it is another machine's, and says whether it did.
pub async fn end(
    instance: Instance<'_>,
    owner: &MachineIdentity,
    credentials: impl Future<Output = Result<Credentials, Error>>,
) -> Result<bool> {
    let id = instance.id;
    let by_hand = instance.deregister_command();
    if owner.differs(&host::detect::machine_identity()).is_some() {
        tracing::warn!(
            "{id} belongs to another machine, and stays registered. If that one is gone, run `{by_hand}`."
        );
        return Ok(false);
    }
    match async { instance.deregister(&credentials.await?).await }.await {
        Err(error) if !aws::ssm::is_unknown_instance(&error) => {
            let is_denied = matches!(&error, Error::Refused(refusal) if refusal.is_denial());
            let tag = " AWS's usual role allows it only for instances with the tag EKSClusterARN.";
            let tag = if is_denied { tag } else { "" };
            let problem = Problem::from(error).during(format!("cannot deregister {id} from SSM"));
            let fix = format!(
                "{}{tag} Or add `--skip deregistration`, and run `{by_hand}` yourself.",
                problem.fix
            );
            Err(problem.fixed_by(fix))
        }
        _ => {
            tracing::info!("deregistered {id} from SSM");
            Ok(true)
        }
    }
}

/// Also says whether a rotation is due or unfinished. The caller holds the lock.
pub async fn credentials(
    http: &Http,
    instance_id: &str,
    is_new: bool,
) -> Result<(Credentials, bool)> {
    let registration = Registration::load(instance_id)?;
    let deadline = Instant::now() + NEW_INSTANCE_TIMEOUT;
    let token = loop {
        match registration.role_token(http).await {
            Err(error) if is_new && aws::ssm::is_unknown_instance(&error) => {
                if Instant::now() >= deadline {
                    let problem = Problem::from(error).during(format!(
                        "SSM has registered {instance_id}, and does not know it yet"
                    ));
                    return Err(
                        problem.fixed_by("Run the command again. The registration is kept.")
                    );
                }
                host::progress::while_waiting(sleep(Duration::from_secs(1))).await;
            }
            reply => break reply.map_err(|error| explain_token(error, instance_id))?,
        }
    };
    Ok((token.credentials, token.rotate || registration.next_key.is_some()))
}

pub async fn is_deregistered(http: &Http, instance_id: &str) -> Result<bool> {
    match Registration::load(instance_id)?.role_token(http).await {
        Ok(_) => Ok(false),
        Err(error) if aws::ssm::is_unknown_instance(&error) => Ok(true),
        Err(error) => Err(explain_token(error, instance_id)),
    }
}

fn explain_token(error: Error, instance_id: &str) -> Problem {
    let Error::Refused(refusal) = &error else { return error.into() };
    let cause = match refusal.code.as_str() {
        "InvalidInstanceId" => "the instance has been deregistered",
        "MachineFingerprintDoesNotMatch" => "its fingerprint is not the registered one",
        "AccessDeniedException" => "SSM does not accept its key, or cannot assume its role",
        _ => return error.into(),
    };
    Problem::new(
        format!("SSM gives no credentials to {instance_id}"),
        format!("{cause} ({})", refusal.detail()),
        "Check the instance and its role in Systems Manager. To register anew, under a new node name, \
         run `nodegraft init -c FILE --new-identity` with a new activation.",
    )
}

/// Starts or finishes a key rotation. Wherever it is cut off, the file has the key that SSM holds.
/// The caller holds the lock.
pub async fn rotate(http: &Http, instance_id: &str) -> Result<()> {
    let mut registration = Registration::load(instance_id)?;
    let next = match registration.next_key.clone() {
        Some(next) => next,
        None => {
            let next = blocking(InstanceKey::generate).await?;
            registration.next_key = Some(next.clone());
            registration.save()?;
            next
        }
    };
    let instance = registration.instance(http);
    if let Err(error) = instance.replace_key(&registration.key, &next).await {
        // An earlier upload may have arrived although its reply did not.
        if instance.role_token(&next, &registration.fingerprint).await.is_err() {
            return Err(error.into());
        }
    }
    Registration { key: next, next_key: None, ..registration }.save()?;
    tracing::info!("rotated the SSM key");
    Ok(())
}

pub fn instance_information() -> InstanceInformation {
    let machine = host::detect::description();
    InstanceInformation {
        os_name: machine.os_name,
        os_version: machine.os_version,
        hostname: machine.hostname,
        address: machine.address,
    }
}

pub async fn heartbeat(
    http: &Http,
    instance_id: &str,
    credentials: &Credentials,
    report_status: bool,
) -> Result<()> {
    let registration = Registration::load(instance_id)?;
    let instance = registration.instance(http);
    instance.heartbeat(credentials, &instance_information()).await?;
    // The role need not be allowed to ask.
    if report_status && let Ok(status) = instance.ping_status(credentials).await {
        tracing::info!("SSM lists {instance_id} as {}", status.as_deref().unwrap_or("unknown"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Registration>("1/ssm.json");
    }
}
