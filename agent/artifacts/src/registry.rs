//! Fetches a small image from a registry that is open or, like ECR, takes a password. It needs no
//! containerd, so it runs beside the other downloads, and it leaves an OCI archive in the cache.

use std::path::PathBuf;

use bytes::Bytes;
use futures::future::try_join_all;
use model::os::Arch;
use model::{Digest, Problem, Result, Secret};
use net::Http;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cache::Cache;

const MAX_BYTES: usize = 32 << 20;
const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Debug, Clone)]
pub struct RegistryCredentials {
    pub username: String,
    pub password: Secret,
}

/// An index has `manifests`; an image has `config` and `layers`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    media_type: Option<String>,
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    #[serde(default)]
    platform: Value,
}

pub async fn fetch(
    http: &Http,
    cache: &Cache,
    name: &str,
    arch: Arch,
    credentials: Option<&RegistryCredentials>,
) -> Result<PathBuf> {
    let unusable = |cause: &str| {
        Problem::new(
            format!("cannot use the image {name}"),
            cause,
            "Check the image in its registry.",
        )
    };
    let (host, repository, tag) =
        split_name(name).ok_or_else(|| unusable("it is not named by a tag"))?;
    let get = async |path: String| {
        let url = format!("https://{host}/v2/{repository}/{path}");
        let request = || {
            let request = http.get(&url).header("Accept", ACCEPT);
            match credentials {
                Some(credentials) => {
                    request.basic_auth(&credentials.username, Some(credentials.password.expose()))
                }
                None => request,
            }
        };
        http.fetch(request, MAX_BYTES).await
    };
    let verified = async |kind: &str, descriptor: &Descriptor| {
        let bytes = get(format!("{kind}/{}", descriptor.digest)).await?;
        let intact = format!("sha256:{}", Digest::of(&bytes)) == descriptor.digest;
        if intact { Ok(bytes) } else { Err(unusable("a part of it fails its checksum")) }
    };
    let parse = |bytes: &Bytes| {
        serde_json::from_slice::<Manifest>(bytes).map_err(|error| unusable(&error.to_string()))
    };

    let mut text = get(format!("manifests/{tag}")).await?;
    let mut manifest = parse(&text)?;
    if manifest.config.is_none() {
        let fits = |entry: &&Descriptor| {
            entry.platform["os"] == "linux" && entry.platform["architecture"] == arch.as_str()
        };
        let ours = manifest.manifests.iter().find(fits);
        text = verified(
            "manifests",
            ours.ok_or_else(|| unusable(&format!("it has no build for {arch}")))?,
        )
        .await?;
        manifest = parse(&text)?;
    }
    let wanted = manifest.config.iter().chain(&manifest.layers);
    let mut blobs = try_join_all(wanted.map(|blob| verified("blobs", blob))).await?;
    let index = json!({"schemaVersion": 2, "manifests": [{
        "mediaType": manifest.media_type.as_deref().unwrap_or(OCI_MANIFEST),
        "digest": format!("sha256:{}", Digest::of(&text)),
        "size": text.len(),
        "annotations": {"io.containerd.image.name": name},
    }]});
    blobs.push(text);
    let archive = oci_archive(&index, &blobs).map_err(|error| unusable(&error.to_string()))?;
    cache.keep_named(name, &archive)
}

/// The registry, the repository and the tag.
fn split_name(name: &str) -> Option<(&str, &str, &str)> {
    if name.contains('@') {
        return None;
    }
    let (host, rest) = name.split_once('/')?;
    let (repository, tag) = rest.rsplit_once(':')?;
    Some((host, repository, tag))
}

fn oci_archive(index: &Value, blobs: &[Bytes]) -> std::io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let mut add = |path: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, path, bytes)
    };
    add("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    add("index.json", index.to_string().as_bytes())?;
    for blob in blobs {
        add(&format!("blobs/sha256/{}", Digest::of(blob)), blob)?;
    }
    tar.into_inner()
}
