//! One self-test at a time, and what clears up after one that is killed.

use std::path::Path;
use std::process::Stdio;

use artifacts::files::Explain;
use host::lock::Lock;
use model::{Problem, Result};
use tokio::process::{Child, Command};

use crate::services::self_test::{LOCK, remove_leftovers};

const HOLDER: &str = "nodegraft's self-test";
/// The subcommand that runs [`clean_up_after_kill`].
const CLEANUP_COMMAND: &str = "clean-self-test";

pub struct Session {
    lock: Lock,
    cleaner: Option<Child>,
}

impl Session {
    pub async fn begin() -> Result<Self> {
        Ok(Self { lock: Lock::acquire(Path::new(LOCK), HOLDER, |_| {}).await?, cleaner: None })
    }

    pub fn begin_if_free() -> Result<Option<Self>> {
        Ok(Lock::if_free(Path::new(LOCK), HOLDER)?.map(|lock| Self { lock, cleaner: None }))
    }

    /// Starts a process that outlives this one, and waits for the lock. So that it comes after the
    /// commands that are running at the kill, those hold the lock too.
    pub fn guard_against_kill(&mut self) -> Result<()> {
        let binary = host::detect::own_binary();
        let mut cleaner = Command::new(&binary);
        cleaner.arg0("nodegraft").arg(CLEANUP_COMMAND).process_group(0);
        cleaner.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        self.cleaner = Some(cleaner.spawn().or_explain("run", &binary)?);
        self.lock.share_with_children().or_explain("share", Path::new(LOCK))
    }

    /// For a test that has cleared up by itself.
    pub async fn end(mut self) {
        if let Some(cleaner) = &mut self.cleaner {
            let _ = cleaner.kill().await;
        }
    }
}

pub async fn clean_up_after_kill() -> Result<()> {
    let _session = Session::begin().await?;
    // containerd may be in the middle of a request that nobody waits for any more.
    net::retrying(async || remove_leftovers().await.map_err(Problem::transient)).await
}
