//! The IAM Roles Anywhere provider. The certificate and key are read for each session, so a renewed
//! pair is picked up without a restart.

use std::fs;
use std::path::Path;

use aws::x509::{Fault, Part, Signer};
use aws::{Credentials, Error};
use host::files::Explain;
use host::net::Http;
use jiff::Timestamp;
use model::config::RolesAnywhere;
use model::{Digest, Problem, Result};

pub fn source(settings: &RolesAnywhere) -> Digest {
    let mut bytes = serde_json::to_vec(settings).unwrap_or_default();
    bytes.extend(fs::read(&settings.certificate_path).unwrap_or_default());
    Digest::of(bytes)
}

/// Something about the certificate or key that `config check` reports.
pub struct Finding {
    /// The key under `iamRolesAnywhere` that it concerns.
    pub key: &'static str,
    pub problem: Problem,
    /// False where the join may work all the same, on the machine that the file is meant for.
    pub fatal: bool,
}

fn signer(settings: &RolesAnywhere) -> Result<Signer, Box<Finding>> {
    let file = |part| match part {
        Part::Certificate => ("certificatePath", &settings.certificate_path),
        Part::Key => ("privateKeyPath", &settings.private_key_path),
    };
    let read = |part| {
        let (key, path) = file(part);
        fs::read(path).or_explain("read", Path::new(path)).map_err(|problem| {
            let fix = format!("Put the file there, or set spec.hybrid.iamRolesAnywhere.{key}.");
            Box::new(Finding { key, problem: Problem { fix, ..problem }, fatal: false })
        })
    };
    Signer::new(&read(Part::Certificate)?, &read(Part::Key)?, Timestamp::now()).map_err(|fault| {
        let Fault { file: part, cause, fix } = fault;
        let (key, path) = file(part);
        Box::new(Finding {
            key,
            problem: Problem::new(format!("cannot use {path}"), cause, fix),
            fatal: true,
        })
    })
}

/// AWS's documented trust policy demands that the two agree. A role may have another policy, so the
/// last word is AWS's.
fn name_mismatch(settings: &RolesAnywhere, signer: &Signer) -> Option<Problem> {
    let common_name = signer.common_name.as_deref().unwrap_or_default();
    (common_name != settings.node_name).then(|| {
        Problem::new(
            format!("the role cannot be assumed as {}", settings.node_name),
            format!("nodeName is {:?}, but the certificate's common name (CN) is {common_name:?}", settings.node_name),
            "Set spec.hybrid.iamRolesAnywhere.nodeName to the CN, or get a certificate for this name.",
        )
    })
}

pub fn inspect_certificate(settings: &RolesAnywhere) -> Option<Finding> {
    match signer(settings) {
        Ok(signer) => name_mismatch(settings, &signer).map(|problem| Finding {
            key: "nodeName",
            problem,
            fatal: false,
        }),
        Err(finding) => Some(*finding),
    }
}

pub async fn credentials(http: &Http, settings: &RolesAnywhere) -> Result<Credentials> {
    let signer = signer(settings).map_err(|finding| finding.problem)?;
    aws::roles_anywhere::create_session(http, settings, &signer).await.map_err(|error| {
        let refusal = match &error {
            Error::Refused(refusal) if !refusal.is_transient() => refusal,
            _ => return error.into(),
        };
        let message = refusal.message.to_lowercase();
        let accept_names = format!(
            "Run `aws rolesanywhere update-profile --region {} --profile-id {} --accept-role-session-name`.",
            settings.region,
            settings.profile_arn.rsplit('/').next().unwrap_or_default()
        );
        let fix = if refusal.status == 404 {
            "Check trustAnchorArn and profileArn, and that both are enabled."
        } else if message.contains("revoked") {
            "Install a new certificate from your CA."
        } else if message.contains("untrusted") {
            "Use a certificate from the trust anchor's CA, with its intermediates after it in the same file."
        } else if message.contains("rolesessionname") && refusal.status == 403 {
            &accept_names
        } else if let Some(mismatch) = name_mismatch(settings, &signer) {
            return Problem { cause: format!("{} ({})", mismatch.cause, refusal.said()), ..mismatch };
        } else {
            "Check that the profile lists roleArn, and that the role's trust policy admits this certificate."
        };
        Problem::new("IAM Roles Anywhere refused a session", refusal.said(), fix)
    })
}
