//! Turns the Kubernetes client's errors into problems, in one way for nodes, hubs and administrators.

use model::Problem;

use crate::transport::own_problem;

/// What one kind of client says about its failed requests.
pub(crate) struct ErrorText<'a> {
    /// The headline for an answer that is an error.
    pub refused: &'a str,
    /// The headline for a request that had no answer. With none, the transport's own stays.
    pub unreachable: Option<&'a str>,
    /// For HTTP 401.
    pub credentials_fix: &'a str,
    /// For any other refusal that a retry would meet again.
    pub request_fix: &'a str,
}

impl ErrorText<'_> {
    pub fn explain(&self, error: kube::Error) -> Problem {
        let transient = |cause: String| {
            Problem::new(self.refused, cause, "Check the cluster's health, then try again.")
                .transient()
        };
        let status = match (own_problem(error), self.unreachable) {
            (Ok(problem), Some(what)) => return problem.during(what),
            (Ok(problem), None) => return problem,
            (Err(kube::Error::Api(status)), _) => status,
            (Err(other), _) => return transient(other.to_string()),
        };
        let cause = format!("{} (HTTP {})", status.message.trim(), status.code);
        match status.code {
            401 => Problem::new(self.refused, cause, self.credentials_fix),
            409 if status.reason == "Conflict" => transient(cause),
            429 | 500.. => transient(cause),
            _ => Problem::new(self.refused, cause, self.request_fix),
        }
    }
}

/// The HTTP status, if the API server has answered.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Another writer came first.
pub fn is_conflict(error: &kube::Error) -> bool {
    status_code(error) == Some(409)
}
