//! The `hybrid` block: how the node proves who it is.

use super::node::is_dns_name;
use super::reader::{Field, Section};
use super::{Activation, Credential, FieldError, Provider, RolesAnywhere};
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
    let provider = providers.pop().flatten().filter(|_| providers.is_empty());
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
        valid.then_some(text).ok_or_else(|| FieldError::new("is not a UUID", id_fix))
    });
    let code = credential(&section, "activationCode", CODE_FIX, activation_code);
    Some(Provider::Ssm(Activation { id: id?, code: code? }))
}

/// A secret under `key`, or the path of its file under `key` with `File` added.
pub fn credential(
    section: &Section<'_>,
    key: &str,
    fix: &str,
    parse: fn(&str) -> Result<Secret, FieldError>,
) -> Option<Credential> {
    let (given, file) = (section.get(key), section.get(&format!("{key}File")));
    match (given.node(), file.node()) {
        (Some(_), Some(_)) => {
            file.report(FieldError::new(format!("is given beside {key}"), "Keep one of the two."));
            None
        }
        (None, Some(_)) => file.required("Give a path.", absolute_path).map(Credential::File),
        (_, None) => given.required(fix, parse).map(Credential::Given),
    }
}

const CODE_FIX: &str = "Copy ActivationCode from `aws ssm create-activation`.";

pub fn activation_code(text: &str) -> Result<Secret, FieldError> {
    let text = text.trim();
    let valid = (20..=250).contains(&text.chars().count()) && !text.contains('\n');
    valid
        .then(|| Secret::new(text))
        .ok_or_else(|| FieldError::new("is not one line of 20 to 250 characters", CODE_FIX))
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
            let flaw = || FieldError::new(format!("{text:?} is not the ARN of a {kind}"), &example);
            region.map(|region| (text.to_owned(), region.to_owned())).ok_or_else(flaw)
        })
    };
    let anchor = arn("trustAnchorArn", "rolesanywhere", "trust-anchor");
    let profile = arn("profileArn", "rolesanywhere", "profile");
    let role = arn("roleArn", "iam", "role");
    let path = |key, default: &str| {
        let field = section.get(key);
        field.text().map_or(Some(default.to_owned()), |_| field.optional(absolute_path))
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
    let ((trust_anchor_arn, region), (profile_arn, profile_region)) = anchor.zip(profile)?;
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

pub fn node_name(text: &str) -> Result<String, FieldError> {
    (text.len() <= 64 && is_dns_name(text)).then(|| text.to_owned()).ok_or_else(|| {
        FieldError::new(
            format!("{text:?} cannot name a node"),
            "Use up to 64 lower-case letters, digits, hyphens and dots.",
        )
    })
}

fn arn_region<'a>(arn: &'a str, service: &str, kind: &str) -> Option<&'a str> {
    let parts: Vec<&str> = arn.splitn(6, ':').collect();
    let ["arn", _, actual, region, _, resource] = parts[..] else { return None };
    let valid = actual == service
        && resource.split_once('/').is_some_and(|(actual, id)| actual == kind && !id.is_empty())
        && (service == "iam" || partition::is_region(region))
        && arn.chars().all(|c| c.is_ascii_graphic());
    valid.then_some(region)
}

/// Services read these files later, from another working directory.
pub fn absolute_path(text: &str) -> Result<String, FieldError> {
    let valid = text.starts_with('/') && !text.ends_with('/') && !text.contains(char::is_control);
    valid.then(|| text.to_owned()).ok_or_else(|| {
        FieldError::new(
            "is not the absolute path of a file",
            "Give the whole path, starting with /.",
        )
    })
}
