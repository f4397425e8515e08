//! The `hybrid` block: how the node gets AWS credentials.

use super::node::is_dns_name;
use super::reader::Field;
use super::{Activation, ActivationCode, Flaw, Provider, RolesAnywhere};
use crate::{Secret, partition};

/// The provider, and whether to write the credentials file.
pub fn read(field: &Field<'_>) -> (Option<Provider>, bool) {
    let section = field.section(&["ssm", "iamRolesAnywhere", "enableCredentialsFile"]);
    let (ssm_field, anywhere_field) = (section.get("ssm"), section.get("iamRolesAnywhere"));
    let provider = match (ssm_field.node().is_some(), anywhere_field.node().is_some()) {
        (true, false) => ssm(&ssm_field),
        (false, true) => roles_anywhere(&anywhere_field),
        (true, true) => {
            field.report(Flaw::new("has both ssm and iamRolesAnywhere", "Keep exactly one."));
            ssm(&ssm_field);
            roles_anywhere(&anywhere_field);
            None
        }
        (false, false) => {
            let flaw = Flaw::new("names no credential provider", "Add ssm or iamRolesAnywhere.");
            section.report_none_of(&["ssm", "iamRolesAnywhere"], flaw);
            None
        }
    };
    (provider, section.get("enableCredentialsFile").boolean())
}

/// Neither value is ever quoted back: the two are easy to swap.
fn ssm(field: &Field<'_>) -> Option<Provider> {
    let section = field.section(&["activationId", "activationCode", "activationCodeFile"]);
    let id_fix = "Copy ActivationId from `aws ssm create-activation`.";
    let id = section.get("activationId").required(id_fix, |text| {
        let hex = text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f' | b'-'));
        let valid = hex && text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        valid.then(|| text.to_owned()).ok_or_else(|| Flaw::new("is not a lower-case UUID", id_fix))
    });
    let (given, file) = (section.get("activationCode"), section.get("activationCodeFile"));
    let code = match (given.node(), file.node()) {
        (Some(_), Some(_)) => {
            file.report(Flaw::new("is given beside activationCode", "Keep one of the two."));
            None
        }
        (None, Some(_)) => file.required("Give a path.", absolute_path).map(ActivationCode::File),
        (_, None) => given.required(CODE_FIX, activation_code).map(ActivationCode::Given),
    };
    Some(Provider::Ssm(Activation { id: id?, code: code? }))
}

const CODE_FIX: &str = "Copy ActivationCode from `aws ssm create-activation`.";

pub fn activation_code(text: &str) -> Result<Secret, Flaw> {
    let text = text.trim();
    let valid = (20..=250).contains(&text.chars().count()) && !text.contains('\n');
    valid
        .then(|| Secret::new(text))
        .ok_or_else(|| Flaw::new("is not one line of 20 to 250 characters", CODE_FIX))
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
    let node_name = section.get("nodeName").required("Set it to the certificate's CN.", |text| {
        (text.len() <= 64 && is_dns_name(text)).then(|| text.to_owned()).ok_or_else(|| {
            Flaw::new(
                format!("{text:?} cannot name a node"),
                "Use up to 64 lower-case letters, digits, hyphens and dots.",
            )
        })
    });
    let arn = |key, service, kind| {
        let example = match service {
            "iam" => format!("Give an ARN like arn:aws:iam::111122223333:{kind}/NAME."),
            _ => format!("Give an ARN like arn:aws:{service}:us-west-2:111122223333:{kind}/ID."),
        };
        section.get(key).required(&example, |text| {
            let region = arn_region(text, service, kind);
            let flaw = || Flaw::new(format!("{text:?} is not the ARN of a {kind}"), &example);
            region.map(|region| (text.to_owned(), region.to_owned())).ok_or_else(flaw)
        })
    };
    let anchor = arn("trustAnchorArn", "rolesanywhere", "trust-anchor");
    let profile = arn("profileArn", "rolesanywhere", "profile");
    let role = arn("roleArn", "iam", "role");
    let path = |key, default: &str| {
        let field = section.get(key);
        field.text().map_or(Some(default.to_owned()), |text| field.accept(absolute_path(text)))
    };
    let certificate_path = path("certificatePath", "/etc/iam/pki/server.pem");
    let private_key_path = path("privateKeyPath", "/etc/iam/pki/server.key");
    let aws_config_path = path("awsConfigPath", "/etc/aws/hybrid/config");
    if aws_config_path.is_some()
        && [&certificate_path, &private_key_path].contains(&&aws_config_path)
    {
        let cause = "names the certificate or the key, which would be overwritten";
        section.get("awsConfigPath").report(Flaw::new(cause, "Give it a path of its own."));
    }
    let ((trust_anchor_arn, region), (profile_arn, profile_region)) = anchor.zip(profile)?;
    if region != profile_region {
        section.get("profileArn").report(Flaw::new(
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
    valid.then_some(region)
}

/// Services read these files later, from another working directory.
pub fn absolute_path(text: &str) -> Result<String, Flaw> {
    let valid = text.starts_with('/') && !text.ends_with('/') && !text.contains(char::is_control);
    valid.then(|| text.to_owned()).ok_or_else(|| {
        Flaw::new("is not the absolute path of a file", "Give the whole path, starting with /.")
    })
}
