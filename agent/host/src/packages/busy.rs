//! Waits for another process to finish with the package manager. Its lock is never taken or removed.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use model::{Problem, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

pub async fn wait(locks: &[&str], timeout: Duration) -> Result<()> {
    let began = Instant::now();
    let mut announced = None;
    while let Some((lock, holder)) = locks.iter().find_map(|lock| Some((lock, holder(lock)?))) {
        if began.elapsed() >= timeout {
            let mut cause = format!("{holder} holds the lock {lock}");
            if !timeout.is_zero() {
                cause += &format!(", and has not released it in {} s", timeout.as_secs());
            }
            return Err(Problem::new(
                "the package manager is busy",
                cause,
                "Let it finish, then run the command again. Do not delete the lock.",
            ));
        }
        if announced.as_ref() != Some(&holder) {
            tracing::info!(
                "waiting up to {} s for {holder}, which holds the lock {lock}",
                timeout.as_secs()
            );
            announced = Some(holder);
        }
        crate::progress::note();
        // The only event for a lock's release is getting it, which would get in apt's way.
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

fn holder(path: &str) -> Option<String> {
    if path.ends_with(".pid") {
        return process(fs::read_to_string(path).ok()?.trim().parse().ok()?);
    }
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    if lock.l_type == libc::F_UNLCK as libc::c_short {
        return None;
    }
    Some(process(lock.l_pid).unwrap_or_else(|| "another process".into()))
}

fn process(id: i32) -> Option<String> {
    let name = fs::read_to_string(format!("/proc/{id}/comm")).ok()?;
    Some(format!("{} (process {id})", name.trim()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pid_file_counts_only_while_its_process_lives() {
        let file = tempfile::NamedTempFile::with_suffix(".pid").unwrap();
        for (id, is_held) in [(std::process::id(), true), (i32::MAX as u32, false)] {
            std::fs::write(&file, id.to_string()).unwrap();
            assert_eq!(super::holder(file.path().to_str().unwrap()).is_some(), is_held);
        }
    }
}
