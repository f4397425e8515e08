//! System accounts.

use artifacts::blocking;
use host::accounts;
use model::Result;
use model::ledger::Prior;
use model::resource::{Observed, Resource};

use super::context::HostContext;

pub async fn observe(name: &str) -> Observed {
    let name = name.to_owned();
    Observed::present_if(blocking(move || accounts::exists(&name)).await)
}

pub async fn apply(context: &HostContext, resource: &Resource, name: &str) -> Result<()> {
    context.claim(resource, Prior::Absent).await?;
    accounts::create(name).await
}

pub async fn revert(name: &str) -> Result<()> {
    accounts::remove(name).await
}
