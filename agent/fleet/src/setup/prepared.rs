//! What `setup` has left for the commands that join machines.

use std::time::Duration;

use aws::s3::{Bucket, MAX_URL_LIFE};
use aws::workstation::Session;
use jiff::Timestamp;
use model::os::Arch;
use model::{Digest, Problem, Result, Secret};

use super::settings::{StoredBinaries, StoredBinary, object_key};
use super::stack::{self, Deployed};
use crate::access::{EksAccess, explain};

pub struct Prepared {
    /// The name of the nodes' role.
    pub node_role: String,
    /// Each as `HOST:PORT`. A routed cluster has none.
    pub hubs: Vec<String>,
    bucket: String,
    binaries: StoredBinaries,
}

pub struct StoredUrl {
    pub url: Secret,
    pub digest: Digest,
    pub expires: Timestamp,
}

impl Prepared {
    pub async fn read(eks: &EksAccess) -> Result<Self> {
        let name = stack::name(&eks.name);
        let deployed = Deployed::read(&eks.session, &name).await?.ok_or_else(|| {
            Problem::new(
                format!("the cluster {} is not prepared for nodes", eks.name),
                format!("there is no stack {name} in {}", eks.session.region),
                format!("Run `nodegraft setup --cluster {}` first.", eks.name),
            )
        })?;
        if deployed.settings.hubs.is_some() && !deployed.has_instances() {
            return Err(deployed.unfinished());
        }
        Ok(Self {
            node_role: deployed.output("NodeRole")?.into(),
            hubs: deployed.listed("Hubs"),
            bucket: deployed.output("Bucket")?.into(),
            binaries: deployed.settings.binaries,
        })
    }

    /// `None` if `setup` had no binary for that architecture.
    pub async fn binary(&self, eks: &EksAccess, arch: Arch) -> Result<Option<Vec<u8>>> {
        let Some(StoredBinary { digest, .. }) = self.binaries.get(arch.as_str()) else {
            return Ok(None);
        };
        let Session { http, region, .. } = &*eks.session;
        let credentials = eks.session.credentials().await?;
        let key = object_key(arch, digest);
        let bucket = Bucket::new(http, &credentials, &self.bucket, region)?;
        let bytes = bucket.get(&key).await.map_err(explain)?;
        if Digest::of(&bytes) != *digest {
            return Err(Problem::new(
                format!("cannot use s3://{}/{key}", self.bucket),
                "it is not what `setup` has stored",
                "Find out who has changed it. Then delete it, and run `nodegraft setup` again.",
            ));
        }
        Ok(Some(bytes.into()))
    }

    /// The URL lasts for `life`, or for as long as S3 and the caller's credentials allow.
    pub async fn binary_url(
        &self,
        eks: &EksAccess,
        arch: Arch,
        life: Duration,
    ) -> Result<Option<StoredUrl>> {
        let Some(StoredBinary { digest, .. }) = self.binaries.get(arch.as_str()).cloned() else {
            return Ok(None);
        };
        let Session { http, region, .. } = &*eks.session;
        let credentials = eks.session.credentials().await?;
        let life = life.min(MAX_URL_LIFE);
        let bucket = Bucket::new(http, &credentials, &self.bucket, region)?;
        let url = bucket.presigned_url(&object_key(arch, &digest), life)?;
        Ok(Some(StoredUrl {
            url,
            digest,
            expires: credentials.expires.min(Timestamp::now() + life),
        }))
    }
}
