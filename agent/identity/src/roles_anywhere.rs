//! The IAM Roles Anywhere provider. The certificate and key are read for each session, so a renewed
//! pair is picked up without a restart.

use std::fs;
use std::path::Path;

use artifacts::files::Explain;
use aws::x509::{PemFile, Signer, SignerError};
use aws::{Credentials, Error};
use jiff::Timestamp;
use model::config::RolesAnywhere;
use model::{Digest, Problem, Result};
use net::Http;

pub fn source(settings: &RolesAnywhere) -> Digest {
    let mut bytes = serde_json::to_vec(settings).unwrap_or_default();
    bytes.extend(fs::read(&settings.certificate_path).unwrap_or_default());
    Digest::of(bytes)
}

/// Something about the certificate or key that `config check` reports.
pub struct CertificateIssue {
    /// The key under `iamRolesAnywhere` that it concerns.
    pub key: &'static str,
    pub problem: Problem,
    /// False where the join may work all the same, on the machine that the file is meant for.
    pub fatal: bool,
}

fn signer(settings: &RolesAnywhere) -> Result<Signer, Box<CertificateIssue>> {
    let file = |part| match part {
        PemFile::Certificate => ("certificatePath", &settings.certificate_path),
        PemFile::Key => ("privateKeyPath", &settings.private_key_path),
    };
    let read = |part| {
        let (key, path) = file(part);
        fs::read(path).or_explain("read", Path::new(path)).map_err(|problem| {
            let fix = format!("Put the file there, or set spec.hybrid.iamRolesAnywhere.{key}.");
            Box::new(CertificateIssue { key, problem: problem.fixed_by(fix), fatal: false })
        })
    };
    Signer::new(&read(PemFile::Certificate)?, &read(PemFile::Key)?, Timestamp::now()).map_err(
        |error| {
            let SignerError { file: part, cause, fix } = error;
            let (key, path) = file(part);
            Box::new(CertificateIssue {
                key,
                problem: Problem::new(format!("cannot use {path}"), cause, fix),
                fatal: true,
            })
        },
    )
}

/// AWS's documented trust policy demands that the two agree. A role may have another policy, so the
/// decision is AWS's.
fn name_mismatch(settings: &RolesAnywhere, signer: &Signer) -> Option<Problem> {
    let common_name = &signer.leaf.common_name;
    if *common_name == settings.node_name {
        return None;
    }
    Some(Problem::new(
        format!("the role cannot be assumed as {}", settings.node_name),
        format!(
            "nodeName is {:?}, but the certificate's common name (CN) is {common_name:?}",
            settings.node_name
        ),
        "Set spec.hybrid.iamRolesAnywhere.nodeName to the CN, or get a certificate for this name.",
    ))
}

pub fn inspect_certificate(settings: &RolesAnywhere) -> Option<CertificateIssue> {
    match signer(settings) {
        Ok(signer) => name_mismatch(settings, &signer).map(|problem| CertificateIssue {
            key: "nodeName",
            problem,
            fatal: false,
        }),
        Err(issue) => Some(*issue),
    }
}

pub async fn credentials(http: &Http, settings: &RolesAnywhere) -> Result<Credentials> {
    let signer = signer(settings).map_err(|issue| issue.problem)?;
    aws::roles_anywhere::create_session(http, settings, &signer).await.map_err(|error| {
        let refusal = match &error {
            Error::Refused(refusal) if !refusal.is_transient() => refusal,
            _ => return error.into(),
        };
        // AWS gives all of these one error code. The message only picks the advice.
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
            return Problem { cause: format!("{} ({})", mismatch.cause, refusal.detail()), ..mismatch };
        } else {
            "Check that the profile lists roleArn, and that the role's trust policy admits this certificate."
        };
        Problem::new("IAM Roles Anywhere refused a session", refusal.detail(), fix)
    })
}
