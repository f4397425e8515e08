//! A configuration that leaves out the cluster and the identity, which a workstation then supplies.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::document::{self, ParsedConfig};
use super::merge::{merge, remove};
use super::overrides::{map, text};
use super::reader::Notes;
use super::yaml::{Node, Value};
use super::{Bootstrap, Config, Credential, Overrides, activation, rewrite, saved_flags};
use crate::diagnostic::FieldError;
use crate::{Secret, VersionRequest};

const PROVIDERS: [&str; 3] = ["ssm", "iamRolesAnywhere", "bootstrapToken"];
/// A secret and its file exclude each other.
const SECRETS: [&str; 4] = ["activationCode", "activationCodeFile", "token", "tokenFile"];
const STAND_IN_ACTIVATION: &str = "00000000-0000-0000-0000-000000000000";
const STAND_IN_TOKEN: &str = "000000.0000000000000000";

/// What a node has to know of the cluster that it is to join.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JoinTarget {
    pub cluster: TargetCluster,
    /// In PEM.
    pub ca: String,
    pub hubs: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TargetCluster {
    Eks { name: String, region: String },
    Other { endpoint: String },
}

/// What a machine registers with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum JoinCredential {
    Activation { id: String, code: Secret },
    Token(Secret),
}

impl Bootstrap {
    /// The token has yet to be made, as in a dry run of `add`.
    pub fn is_stand_in(&self) -> bool {
        matches!(&self.token, Credential::Given(token) if token.expose() == STAND_IN_TOKEN)
    }
}

impl JoinCredential {
    fn to_tree(&self) -> Option<Node> {
        match self {
            Self::Activation { id, code } => {
                let keys = [("activationId", id.as_str()), ("activationCode", code.expose())];
                map([("ssm", map(keys.map(|(key, value)| (key, text(Some(value))))))])
            }
            Self::Token(token) => {
                map([("bootstrapToken", map([("token", text(Some(token.expose())))]))])
            }
        }
    }
}

impl JoinTarget {
    /// Checks `partial` with this cluster added, and with a stand-in for the credential. The errors have
    /// the lines of `partial`.
    pub fn complete(&self, partial: &[u8]) -> ParsedConfig {
        let flags = saved_flags::first_pool(partial);
        let add = |root: &mut Node, notes: &Notes| self.add_to(root, notes);
        document::read_edited(partial, &Overrides::default(), Some(&flags), Some(&add))
    }

    fn add_to(&self, root: &mut Node, notes: &Notes) {
        let clash = |path: &[&str], node: &Node, cause: &str, fix: &str| {
            let error = FieldError::new(cause, fix).at(node.line, path.join("."));
            notes.errors.borrow_mut().push(error);
        };
        let own_token =
            ["token", "tokenFile"].map(|key| vec!["spec", "hybrid", "bootstrapToken", key]);
        let providers = PROVIDERS.map(|provider| vec!["spec", "hybrid", provider]);
        // A node's name is a setting, and it stands beside the token.
        let identities = match self.cluster {
            TargetCluster::Eks { .. } => providers.to_vec(),
            TargetCluster::Other { .. } => [&providers[..2], &own_token].concat(),
        };
        for path in identities {
            if let Some(node) = root.at(&path) {
                let cause = "names an identity, and this command makes one for each machine";
                let fix = "Remove it. Or leave out --cluster, --kubeconfig and --context, and the file is used as it is.";
                clash(&path, node, cause, fix);
            }
            remove(root, &path);
        }

        let packed_ca = BASE64_STANDARD.encode(&self.ca);
        let (mut cluster, credential) = match &self.cluster {
            TargetCluster::Eks { name, region } => {
                let id = STAND_IN_ACTIVATION.into();
                let code = Secret::new(activation::REMOVED);
                (vec![("name", name), ("region", region)], JoinCredential::Activation { id, code })
            }
            TargetCluster::Other { .. } => (
                vec![("certificateAuthority", &packed_ca)],
                JoinCredential::Token(Secret::new(STAND_IN_TOKEN)),
            ),
        };
        for (key, supplied) in &cluster {
            let path = ["spec", "cluster", key];
            if let Some(node) = root.at(&path).filter(|node| node.text() != Some(supplied)) {
                clash(&path, node, "is not that of the cluster on the command line", "Remove it.");
            }
        }

        // A site may reach the API server or the hubs by addresses of its own.
        let is_stated = |block, key| root.at(&["spec", block, key]).is_some();
        if let TargetCluster::Other { endpoint } = &self.cluster
            && !is_stated("cluster", "apiServerEndpoint")
        {
            cluster.insert(0, ("apiServerEndpoint", endpoint));
        }
        let hubs = (!self.hubs.is_empty() && !is_stated("overlay", "hub"))
            .then(|| Node::added(Value::List(self.hubs.iter().map(|hub| bare(hub)).collect())));
        let spec = map([
            ("cluster", map(cluster.into_iter().map(|(key, value)| (key, text(Some(value)))))),
            ("hybrid", credential.to_tree()),
            ("overlay", map([("hub", hubs)])),
        ]);
        merge_into_spec(root, spec);
    }
}

/// In quotes, it would later be taken for a flag's value.
fn bare(text: &str) -> Node {
    Node::added(Value::Scalar { text: text.to_owned(), plain: true })
}

fn merge_into_spec(root: &mut Node, spec: Option<Node>) {
    if let Some(later) = map([("spec", spec)]) {
        merge(root, later, &mut Vec::new());
    }
}

/// A text that cannot be parsed stays as it is, for its reader to report.
fn edited(config: &Secret, edit: impl FnOnce(&mut Node)) -> Secret {
    let Some((mut root, others)) = document::trees(config.expose().as_bytes()) else {
        return config.clone();
    };
    edit(&mut root);
    Secret::new(rewrite::documents([&root].into_iter().chain(&others)))
}

/// `hybrid` has one provider. What that leaves out, such as the node's name, stays.
fn replace_identity(root: &mut Node, hybrid: Option<Node>) {
    let has = |path: &[&str]| hybrid.as_ref().is_some_and(|new| new.at(path).is_some());
    for provider in PROVIDERS {
        if !has(&[provider]) {
            remove(root, &["spec", "hybrid", provider]);
        }
        for key in SECRETS.into_iter().filter(|key| !has(&[provider, key])) {
            remove(root, &["spec", "hybrid", provider, key]);
        }
    }
    merge_into_spec(root, map([("hybrid", hybrid)]));
}

/// The text of a configuration, with this credential in place of its own.
pub fn with_credential(config: &Secret, credential: &JoinCredential) -> Secret {
    edited(config, |root| replace_identity(root, credential.to_tree()))
}

/// The text of a configuration, with the identity of the one that a node has `saved`.
pub fn with_identity_of(config: &Secret, saved: &Secret) -> Secret {
    let root = document::trees(saved.expose().as_bytes()).map(|(root, _)| root);
    let provider = |name| (name, root.as_ref().and_then(|root| root.at(&["spec", "hybrid", name])));
    let Some(mut hybrid) = map(PROVIDERS.map(provider).map(|(name, node)| (name, node.cloned())))
    else {
        return config.clone();
    };
    // A node keeps its name anyway, and another one in `config` must not go unnoticed.
    remove(&mut hybrid, &["bootstrapToken", "nodeName"]);
    edited(config, |root| replace_identity(root, Some(hybrid)))
}

impl Config {
    #[must_use]
    pub fn with_kubernetes_version(self, version: VersionRequest) -> Self {
        let key = map([("kubernetesVersion", text(Some(&version.to_string())))]);
        let text = edited(&self.text, |root| merge_into_spec(root, map([("artifacts", key)])));
        Self { text, kubernetes_version: Some(version), ..self }
    }
}
