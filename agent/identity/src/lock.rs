//! The lock on the credential cache and the SSM key. It is apart from the converge lock, so a token
//! never waits for a reconcile.

use std::path::Path;

use host::lock::Lock;
use model::Result;

pub async fn acquire() -> Result<Lock> {
    Lock::acquire(Path::new("/run/nodegraft/credentials.lock"), "nodegraft", |_| {}).await
}
