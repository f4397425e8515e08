//! Cached credentials, and when each kind of user gives up on them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::store;
use aws::Credentials;
use jiff::Timestamp;
use model::{Digest, Result, paths};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CachedCredentials {
    pub(crate) node_name: String,
    pub(crate) source: Digest,
    pub(crate) issued: Timestamp,
    pub credentials: Credentials,
}

fn path() -> PathBuf {
    Path::new(paths::IDENTITY_DIR).join("credentials.json")
}

impl CachedCredentials {
    /// A cache that cannot be read is an empty one.
    pub(crate) fn load() -> Option<Self> {
        store::load(&path(), FORMAT).ok()?
    }

    pub(crate) fn save(&self) -> Result<()> {
        artifacts::files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
        store::overwrite(&path(), FORMAT, self)
    }

    fn after(&self, share_of_life: f64) -> Timestamp {
        self.issued + self.credentials.expires.duration_since(self.issued).mul_f64(share_of_life)
    }

    /// When the daemon renews.
    pub fn renew_at(&self) -> Timestamp {
        self.after(0.5)
    }

    /// When `token` stops counting on the daemon and renews by itself.
    pub(crate) fn stale_at(&self) -> Timestamp {
        self.after(0.7)
    }

    /// Credentials from the future mean that the clock was set back, and their age is unknown.
    pub(crate) fn holds(&self, now: Timestamp, until: Timestamp) -> bool {
        (self.issued..until).contains(&now)
    }

    /// A token dies with its credentials, so kubelet is told to come back before they end.
    pub(crate) fn token_expiry(&self, now: Timestamp) -> Timestamp {
        let soon = (now + Duration::from_secs(5)).min(self.credentials.expires);
        self.after(0.9).max(soon).min(now + aws::sts::TOKEN_LIFE)
    }
}

#[cfg(test)]
mod tests {
    use model::Secret;

    use super::*;

    fn minute(number: i64) -> Timestamp {
        Timestamp::from_second(number * 60).unwrap()
    }

    fn hour_long() -> CachedCredentials {
        let credentials = Credentials {
            access_key_id: "id".into(),
            secret_access_key: Secret::new("secret"),
            session_token: Secret::new("token"),
            expires: minute(60),
        };
        CachedCredentials {
            node_name: "node".into(),
            source: Digest::of(""),
            issued: minute(0),
            credentials,
        }
    }

    #[test]
    fn a_token_never_claims_to_outlive_its_credentials() {
        let cached = hour_long();
        assert_eq!(cached.token_expiry(minute(1)), minute(15));
        assert_eq!(cached.token_expiry(minute(45)), minute(54));
        assert!((minute(59)..=minute(60)).contains(&cached.token_expiry(minute(59))));
    }

    #[test]
    fn a_clock_set_back_ends_the_credentials() {
        let cached = hour_long();
        assert!(cached.holds(minute(29), cached.renew_at()));
        assert!(!cached.holds(minute(30), cached.renew_at()));
        assert!(!cached.holds(minute(-1), cached.renew_at()));
    }

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<CachedCredentials>("1/credentials.json");
    }
}
