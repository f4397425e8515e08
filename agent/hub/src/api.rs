//! The hub's resources in the Kubernetes API, and how the API's errors read.

use std::time::{Duration, Instant};

use cluster::admin;
use kube::core::{ApiResource, GroupVersionKind, NotUsed, Object};
use kube::runtime::utils::Backoff;
use model::Problem;

pub const NAMESPACE: &str = "nodegraft-system";
pub const GROUP: &str = "nodegraft:hubs";
pub const APPLY_MANIFEST: &str = "Run `nodegraft hub manifest | kubectl apply -f -`, and log the hub in as \
    the service account nodegraft-hub or a member of the group nodegraft:hubs.";

/// One of our custom resources.
pub type Record<Spec> = Object<Spec, NotUsed>;

pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("nodegraft.io", "v1alpha1", kind))
}

/// Another writer came first.
pub fn is_conflict(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}

pub fn explain(error: kube::Error) -> Problem {
    const WHAT: &str = "the cluster refused the hub's request";
    match error {
        kube::Error::Api(status) if matches!(status.code, 403 | 404) => {
            Problem::new(WHAT, status.message.trim().to_owned(), APPLY_MANIFEST)
        }
        kube::Error::Api(status) if status.code == 401 => {
            Problem::new(WHAT, status.message.clone(), "`nodegraft hub check` says what to do.")
        }
        kube::Error::Api(status) => {
            Problem::new(WHAT, status.message.clone(), "Try again.").transient()
        }
        error => match admin::own_problem(error) {
            Ok(problem) => problem.during("the hub cannot reach the cluster"),
            Err(error) => Problem::new(WHAT, error.to_string(), "Try again.").transient(),
        },
    }
}

/// Pauses between attempts to watch. kube's own grow to half a minute, which a node would sit out.
#[derive(Default)]
pub struct Pauses {
    length: Duration,
    last: Option<Instant>,
}

impl Iterator for Pauses {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        if self.last.is_some_and(|last| last.elapsed() > Duration::from_secs(10)) {
            self.length = Duration::ZERO;
        }
        self.length = (self.length * 2).clamp(Duration::from_millis(200), Duration::from_secs(3));
        self.last = Some(Instant::now());
        Some(self.length)
    }
}

impl Backoff for Pauses {
    /// kube calls this before each list, also before one that will fail, so only time starts them over.
    fn reset(&mut self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_while_each_list_fails() {
        let mut pauses = Pauses::default();
        let lengths = [(); 6].map(|()| {
            pauses.reset();
            pauses.next().unwrap().as_millis()
        });
        assert_eq!(lengths, [200, 400, 800, 1600, 3000, 3000]);
    }
}
