//! Gives freed memory back to the kernel. glibc does so by itself only at the top of a heap, so a
//! service would otherwise stay as large as its busiest moment made it.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(30);

pub async fn keep_trimmed() -> ! {
    loop {
        tokio::time::sleep(INTERVAL).await;
        trim();
    }
}

#[allow(unsafe_code)]
fn trim() {
    // SAFETY: it takes no pointer, and locks each arena while it works on that.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
