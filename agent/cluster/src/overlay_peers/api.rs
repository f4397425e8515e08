//! The hub's custom resources in the Kubernetes API.

use std::collections::BTreeMap;
use std::ops::Deref;

use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::core::{ApiResource, GroupVersionKind, NotUsed, Object};
use kube::{Api, ResourceExt};
use model::{Problem, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api_error::{ErrorText, is_conflict, status_code};

pub const NAMESPACE: &str = "nodegraft-system";
pub const APPLY_MANIFEST: &str = "Run `nodegraft hub manifest | kubectl apply -f -`, and give the hub the \
    credentials of the service account nodegraft-hub or of a member of the group nodegraft:hubs.";

/// For the requests of a hub, and of the commands that manage one.
pub fn explain(error: kube::Error) -> Problem {
    let text = ErrorText {
        refused: "the cluster refused the hub's request",
        unreachable: Some("the hub cannot reach the cluster"),
        credentials_fix: "`nodegraft hub check` says what to do.",
        request_fix: APPLY_MANIFEST,
    };
    text.explain(error)
}

/// One of our custom resources. They are cluster-scoped and have no status.
pub type Record<Spec> = Object<Spec, NotUsed>;

pub trait RecordSpec: Clone + PartialEq + std::fmt::Debug + Serialize + DeserializeOwned {
    const KIND: &str;

    fn resource() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("nodegraft.io", "v1alpha1", Self::KIND))
    }

    fn labels(_name: &str) -> Option<BTreeMap<String, String>> {
        None
    }

    fn into_record(self, name: &str) -> Record<Self> {
        let mut record = Record::new(name, &Self::resource(), self);
        record.metadata.labels = Self::labels(name);
        record
    }
}

/// kube's API for one of our kinds, with conditional writes.
#[derive(Clone)]
pub struct RecordApi<Spec: RecordSpec>(Api<Record<Spec>>);

impl<Spec: RecordSpec> Deref for RecordApi<Spec> {
    type Target = Api<Record<Spec>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<Spec: RecordSpec> RecordApi<Spec> {
    pub fn new(client: kube::Client) -> Self {
        Self(Api::all_with(client, &Spec::resource()))
    }

    /// Reads one record, and writes what `change` makes of it unless that is the same. It starts
    /// over if another writer came between. Returns the spec as the cluster then has it.
    pub async fn compare_and_swap<F>(
        &self,
        name: &str,
        change: impl Fn(Option<Spec>) -> F,
    ) -> Result<Spec>
    where
        F: Future<Output = Result<Spec>>,
    {
        let params = PostParams::default();
        loop {
            let before = self.get_opt(name).await.map_err(explain)?;
            let existed = before.is_some();
            let spec = change(before.as_ref().map(|record| record.spec.clone())).await?;
            let written = match before {
                Some(record) if record.spec == spec => return Ok(spec),
                Some(record) => self.replace(name, &params, &Record { spec, ..record }).await,
                None => self.create(&params, &spec.into_record(name)).await,
            };
            match written {
                Ok(record) => return Ok(record.spec),
                Err(error) if is_conflict(&error) => {}
                // It was deleted after it was read.
                Err(error) if existed && status_code(&error) == Some(404) => {}
                Err(error) => return Err(explain(error)),
            }
        }
    }

    /// Fails with a conflict if the record has changed since it was read.
    pub async fn delete_unchanged(&self, record: &Record<Spec>) -> kube::Result<()> {
        let unchanged = Preconditions { resource_version: record.resource_version(), uid: None };
        let params = DeleteParams::default().preconditions(unchanged);
        self.delete(&record.name_any(), &params).await.map(drop)
    }
}
