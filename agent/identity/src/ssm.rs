//! The SSM provider: a registration on disk, and the key that proves it.

use std::path::{Path, PathBuf};

use aws::ssm::{Instance, Key};
use aws::{Credentials, Error};
use host::net::Http;
use host::{blocking, files, store};
use model::config::{self, Activation, ActivationCode};
use model::{Problem, Result, Secret, paths};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

/// One file for each registration. An earlier one is never deleted: it may be all that is left of
/// the identity of the machine that this one was cloned from.
#[derive(Serialize, Deserialize)]
pub struct Registration {
    pub instance_id: String,
    pub machine_id: String,
    pub activation_id: String,
    /// Counts this machine's registrations.
    sequence: u32,
    region: String,
    fingerprint: String,
    key: Key,
    /// Saved before it is uploaded. While it is here, SSM holds one of the two keys.
    next_key: Option<Key>,
}

impl Registration {
    fn path(instance_id: &str) -> PathBuf {
        Path::new(paths::IDENTITY_DIR).join(format!("ssm-{instance_id}.json"))
    }

    fn load(instance_id: &str) -> Result<Self> {
        let path = Self::path(instance_id);
        store::load(&path, FORMAT)?.ok_or_else(|| {
            Problem::new(
                format!("the SSM key of {instance_id} is gone"),
                format!("{} does not exist", path.display()),
                "Restore it from a backup, or register anew with `nodegraft init --new-identity`.",
            )
        })
    }

    fn save(&self) -> Result<()> {
        store::save(&Self::path(&self.instance_id), FORMAT, self)
    }

    pub fn latest() -> Result<Option<Self>> {
        let mut all: Vec<Self> = Vec::new();
        for path in files::list(Path::new(paths::IDENTITY_DIR)) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with("ssm-") && name.ends_with(".json") {
                all.extend(store::load(&path, FORMAT)?);
            }
        }
        Ok(all.into_iter().max_by_key(|registration| registration.sequence))
    }

    fn instance<'a>(&'a self, http: &'a Http) -> Instance<'a> {
        Instance { http, region: &self.region, id: &self.instance_id }
    }
}

pub async fn register(
    http: &Http,
    region: &str,
    activation: &Activation,
    machine_id: &str,
) -> Result<String> {
    let code = code(activation)?;
    files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
    let sequence = Registration::latest()?.map_or(1, |earlier| earlier.sequence + 1);
    let (key, fingerprint) = (blocking(Key::generate).await?, uuid::Uuid::new_v4().to_string());
    // A slot is spent only when there is room for the key.
    drop(files::Staged::bytes(&Registration::path("trial"), 0o600, &[0; 8192])?);
    let reply = aws::ssm::register(http, region, (&activation.id, &code), &key, &fingerprint).await;
    let registration = Registration {
        instance_id: reply.map_err(|error| explain_registration(error, activation, region))?,
        machine_id: machine_id.to_owned(),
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

fn code(activation: &Activation) -> Result<Secret> {
    let path = match &activation.code {
        ActivationCode::Given(code) => return Ok(code.clone()),
        ActivationCode::File(path) => Path::new(path),
    };
    let text = std::fs::read_to_string(path)
        .map_err(|error| files::problem("read the activation code in", path, &error))?;
    config::activation_code(&text).map_err(|flaw| {
        Problem::new(
            format!("cannot use the activation code in {}", path.display()),
            format!("it {}", flaw.cause),
            flaw.fix,
        )
    })
}

fn explain_registration(error: Error, activation: &Activation, region: &str) -> Problem {
    let Error::Refused(refusal) = &error else { return error.into() };
    let create = format!("`aws ssm create-activation --region {region}`");
    let (cause, fix) = match refusal.code.as_str() {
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
        _ => return error.into(),
    };
    Problem::new(
        format!("cannot register with the SSM activation {}", activation.id),
        format!("{cause} ({})", refusal.said()),
        fix,
    )
}

/// Goes on with a registration, and binds it to this machine if the user has said to keep it.
pub async fn reuse(instance_id: &str, activation: &Activation, machine_id: &str) -> Result<()> {
    let _lock = crate::lock().await?;
    let mut registration = Registration::load(instance_id)?;
    if registration.activation_id != activation.id {
        tracing::info!(
            "keeping the SSM identity {instance_id}; the new activation is used only with --new-identity"
        );
    }
    if registration.machine_id == machine_id {
        return Ok(());
    }
    machine_id.clone_into(&mut registration.machine_id);
    registration.save()
}

/// Also says whether a rotation is due or unfinished. The caller holds the lock.
pub async fn credentials(http: &Http, instance_id: &str) -> Result<(Credentials, bool)> {
    let registration = Registration::load(instance_id)?;
    let instance = registration.instance(http);
    let first = instance.role_token(&registration.key, &registration.fingerprint).await;
    let token = match (first, &registration.next_key) {
        (Err(Error::Refused(refusal)), Some(next)) if !refusal.is_transient() => {
            instance.role_token(next, &registration.fingerprint).await
        }
        (first, _) => first,
    };
    let token = token.map_err(|error| explain_token(error, instance_id))?;
    Ok((token.credentials, token.rotate || registration.next_key.is_some()))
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
        format!("{cause} ({})", refusal.said()),
        "Check the instance and its role in Systems Manager. To register anew, under a new node name, \
         run `nodegraft init --new-identity` with a new activation.",
    )
}

/// Starts or finishes a key rotation. Wherever it is cut off, the file has the key that SSM holds.
/// The caller holds the lock.
pub async fn rotate(http: &Http, instance_id: &str) -> Result<()> {
    let mut registration = Registration::load(instance_id)?;
    let next = match registration.next_key.clone() {
        Some(next) => next,
        None => {
            let next = blocking(Key::generate).await?;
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

pub async fn heartbeat(
    http: &Http,
    instance_id: &str,
    credentials: &Credentials,
    report_status: bool,
) -> Result<()> {
    let registration = Registration::load(instance_id)?;
    let instance = registration.instance(http);
    instance.heartbeat(credentials, &host::detect::description()).await?;
    // The role need not be allowed to ask.
    if report_status && let Ok(status) = instance.ping_status(credentials).await {
        tracing::info!("SSM lists {instance_id} as {}", status.as_deref().unwrap_or("unknown"));
    }
    Ok(())
}
