//! The error that denies a CSR. Any other leaves it pending.

use model::{ErrorKind, Problem};

pub fn denied(cause: impl Into<String>, fix: impl Into<String>) -> Problem {
    Problem::new("enrolment denied", cause, fix).with_kind(ErrorKind::EnrolmentDenied)
}

pub fn is_denial(problem: &Problem) -> bool {
    problem.kind == ErrorKind::EnrolmentDenied
}
