//! The `hybrid` block: how the node proves who it is.

use super::reader::Field;
use super::values::{credential, credential_path, node_name};
use super::{Activation, Provider, RolesAnywhere};
use crate::diagnostic::FieldError;
use crate::{Secret, partition};

/// The provider, and whether to write the credentials file.
pub fn read(field: &Field<'_>) -> (Option<Provider>, bool) {
    const KEYS: [&str; 3] = ["ssm", "iamRolesAnywhere", "bootstrapToken"];
    let section = field.section(&[KEYS[0], KEYS[1], KEYS[2], "enableCredentialsFile"]);
    let readers = KEYS.into_iter().zip([ssm, roles_anywhere, super::token::read]);
    let given = readers.filter(|(key, _)| section.get(key).node().is_some());
    let (keys, mut providers): (Vec<_>, Vec<_>) =
        given.map(|(key, read)| (key, read(&section.get(key)))).unzip();
    if keys.is_empty() {
        let fix = "Add ssm, iamRolesAnywhere or bootstrapToken.";
        section.report_none_of(&KEYS, FieldError::new("names no credential provider", fix));
    } else if keys.len() > 1 {
        field.report(FieldError::new(
            format!("has both {}", keys.join(" and ")),
            "Keep exactly one.",
        ));
    }
    let provider = if providers.len() == 1 { providers.remove(0) } else { None };
    let file = section.get("enableCredentialsFile");
    let has_file = file.boolean();
    if has_file && keys == [KEYS[2]] {
        file.report(FieldError::new(
            "needs AWS credentials, and a bootstrap token gives none",
            "Remove it.",
        ));
    }
    (provider, has_file)
}

/// Neither value is ever quoted back: the two are easy to swap.
fn ssm(field: &Field<'_>) -> Option<Provider> {
    let section = field.section(&["activationId", "activationCode", "activationCodeFile"]);
    let id_fix = "Copy ActivationId from `aws ssm create-activation`.";
    let id = section.get("activationId").required(id_fix, |text| {
        let text = text.trim().to_ascii_lowercase();
        let hex = text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f' | b'-'));
        let valid = hex && text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        if valid { Ok(text) } else { Err(FieldError::new("is not a UUID", id_fix)) }
    });
    let code = credential(&section, "activationCode", CODE_FIX, activation_code);
    Some(Provider::Ssm(Activation { id: id?, code: code? }))
}

const CODE_FIX: &str = "Copy ActivationCode from `aws ssm create-activation`.";

pub fn activation_code(text: &str) -> Result<Secret, FieldError> {
    let text = text.trim();
    if !(20..=250).contains(&text.chars().count()) || text.contains('\n') {
        return Err(FieldError::new("is not one line of 20 to 250 characters", CODE_FIX));
    }
    Ok(Secret::new(text))
}

fn roles_anywhere(field: &Field<'_>) -> Option<Provider> {
    let section = field.section(&[
        "nodeName",
        "trustAnchorArn",
        "profileArn",
        "roleArn",
        "certificatePath",
        "privateKeyPath",
        "awsConfigPath",
    ]);
    let node_name = section.get("nodeName").required("Set it to the certificate's CN.", node_name);
    let arn = |key, service, kind| {
        let example = match service {
            "iam" => format!("Give an ARN like arn:aws:iam::111122223333:{kind}/NAME."),
            _ => format!("Give an ARN like arn:aws:{service}:us-west-2:111122223333:{kind}/ID."),
        };
        section.get(key).required(&example, |text| {
            let region = arn_region(text, service, kind);
            let error =
                || FieldError::new(format!("{text:?} is not the ARN of a {kind}"), &example);
            region.map(|region| (text.to_owned(), region.to_owned())).ok_or_else(error)
        })
    };
    let anchor = arn("trustAnchorArn", "rolesanywhere", "trust-anchor");
    let profile = arn("profileArn", "rolesanywhere", "profile");
    let role = arn("roleArn", "iam", "role");
    let path = |key, default: &str| {
        let field = section.get(key);
        if field.text().is_some() {
            field.optional(credential_path)
        } else {
            Some(default.to_owned())
        }
    };
    let certificate_path = path("certificatePath", "/etc/iam/pki/server.pem");
    let private_key_path = path("privateKeyPath", "/etc/iam/pki/server.key");
    let aws_config_path = path("awsConfigPath", crate::paths::AWS_CONFIG);
    if aws_config_path.is_some()
        && [&certificate_path, &private_key_path].contains(&&aws_config_path)
    {
        let cause = "names the certificate or the key, which would be overwritten";
        section.get("awsConfigPath").report(FieldError::new(cause, "Give it a path of its own."));
    }
    let (trust_anchor_arn, region) = anchor?;
    let (profile_arn, profile_region) = profile?;
    if region != profile_region {
        section.get("profileArn").report(FieldError::new(
            format!("is in {profile_region}, and the trust anchor in {region}"),
            "Use a profile and a trust anchor of one region.",
        ));
    }
    let settings = RolesAnywhere {
        node_name: node_name?,
        region,
        trust_anchor_arn,
        profile_arn,
        role_arn: role?.0,
        certificate_path: certificate_path?,
        private_key_path: private_key_path?,
    };
    Some(Provider::RolesAnywhere { settings, aws_config_path: aws_config_path? })
}

fn arn_region<'a>(arn: &'a str, service: &str, kind: &str) -> Option<&'a str> {
    let parts: Vec<&str> = arn.splitn(6, ':').collect();
    let ["arn", _, actual, region, _, resource] = parts[..] else { return None };
    let valid = actual == service
        && resource.split_once('/').is_some_and(|(actual, id)| actual == kind && !id.is_empty())
        && (service == "iam" || partition::is_region(region))
        && arn.chars().all(|c| c.is_ascii_graphic());
    if valid { Some(region) } else { None }
}
