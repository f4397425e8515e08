//! Where containerd gets each registry's images from, as the `hosts.toml` files that it reads at
//! every pull.

use std::collections::BTreeMap;

use toml::{Table, Value};
use url::Url;

use super::schema::{self, IMAGES, Schema};
use super::table::{get, text};
use crate::render::HEADER;
use crate::{Problem, Result, Version};

/// containerd's name for every registry that has no entry of its own.
pub const DEFAULT: &str = "_default";
pub const HOSTS_FILE: &str = "hosts.toml";
/// Beside [`HOSTS_FILE`]. Without that file, containerd would trust one whose name ends in `.crt`.
pub const CA_FILE: &str = "nodegraft-ca.pem";

/// By the name with which images begin.
pub type Registries = BTreeMap<String, Registry>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Registry {
    /// In the order in which they are tried.
    pub mirrors: Vec<Url>,
    /// Whether the registry itself is tried after them. It is, where there are none.
    pub fallback: bool,
    /// In PEM.
    pub ca: Option<String>,
    pub ca_file: Option<String>,
}

impl Registry {
    pub fn hosts_toml(&self) -> String {
        // containerd tries `server` last, and takes the registry itself where there is none.
        let (mut text, mirrors) = match self.mirrors.split_last() {
            Some((last, earlier)) if !self.fallback => {
                (format!("server = {}\n{}", quoted(last), self.mirror_settings(last)), earlier)
            }
            _ => (self.trust(), &self.mirrors[..]),
        };
        // containerd 1 ignores a file that lacks this table.
        text += "\n[host]\n";
        for mirror in mirrors {
            text += &format!("\n[host.{}]\n{}", quoted(mirror), self.mirror_settings(mirror));
        }
        format!("{HEADER}{text}")
    }

    fn mirror_settings(&self, mirror: &Url) -> String {
        let mut text = String::from("capabilities = [\"pull\", \"resolve\"]\n");
        // Such as a project of Harbor's or a prefix of ECR's. containerd would add another `/v2`.
        if mirror.path().contains("/v2/") {
            text += "override_path = true\n";
        }
        if mirror.scheme() == "https" {
            text += &self.trust();
        }
        text
    }

    fn trust(&self) -> String {
        let own = self.ca.as_ref().map(|_| CA_FILE);
        let files = Vec::from_iter(own.into_iter().chain(self.ca_file.as_deref()));
        if files.is_empty() { String::new() } else { format!("ca = {}\n", Value::from(files)) }
    }
}

fn quoted(mirror: &Url) -> Value {
    mirror.as_str().trim_end_matches('/').into()
}

/// Of the two spellings of a port, containerd looks for this one first.
pub fn directory_name(registry: &str) -> String {
    match registry.rsplit_once(':') {
        Some((host, port)) => format!("{host}_{port}_"),
        None => registry.to_owned(),
    }
}

/// The name of the entry that containerd goes by for this image.
pub fn entry_for<'a>(registries: &'a Registries, image: &str) -> Option<&'a str> {
    let first = image.split_once('/').map(|(first, _)| first);
    let host = first.filter(|first| names_a_host(first)).unwrap_or("docker.io");
    let entry = registries.get_key_value(host).or(registries.get_key_value(DEFAULT));
    entry.map(|(name, _)| name.as_str())
}

/// Any other first part of an image's name is an account at docker.io.
pub fn names_a_host(text: &str) -> bool {
    text.contains(['.', ':']) || text == "localhost"
}

/// The CA files outside its own directory that a `hosts.toml` of ours names.
pub fn ca_files_in(hosts_toml: &str) -> Vec<String> {
    let root: Table = hosts_toml.parse().unwrap_or_default();
    let mirrors = root.get("host").and_then(Value::as_table).into_iter().flat_map(Table::values);
    let lists = root.get("ca").into_iter().chain(mirrors.filter_map(|mirror| mirror.get("ca")));
    let files = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
    let mut files = Vec::from_iter(files.filter(|file| *file != CA_FILE).map(str::to_owned));
    files.dedup();
    files
}

/// Where a containerd with this `config.toml` looks first. Fails if it would look nowhere.
pub fn hosts_directory(config: &str, version: Option<Version>) -> Result<String> {
    let schema = Schema::V3;
    let mut all: Table = config.parse().unwrap_or_default();
    schema::modernize(&mut all);
    schema.convert(&mut all);
    let refuse = |cause: &str, fix: &str| {
        Err(Problem::new("containerd would ignore spec.containerd.registries", cause, fix))
    };
    let Some(list) = text(&all, &schema.registry("config_path")) else {
        return refuse(
            "its registry.config_path is empty, as it must be beside registry.mirrors or a registry's tls",
            "Move those settings to spec.containerd.registries. They are in spec.containerd.config, \
             or in a file under /etc/containerd. With `--skip config`, also set \
             registry.config_path to /etc/containerd/certs.d.",
        );
    };
    let is_on = |key: &[&str]| get(&all, key).and_then(Value::as_bool) == Some(true);
    let uses_transfer_service = version >= Some(Version(2, 1, 0))
        && !is_on(&schema.unpacking("discard_unpacked_layers"))
        && !is_on(&["plugins", IMAGES, "use_local_image_pull"]);
    let first = list.split(':').next().unwrap_or(list);
    if uses_transfer_service && first != list {
        return refuse(
            "its registry.config_path is a list, which its transfer service reads as one directory",
            "Name one directory there.",
        );
    }
    if !first.starts_with('/') {
        return refuse("its registry.config_path is not an absolute path", "Make it one.");
    }
    Ok(first.trim_end_matches('/').to_owned())
}
