//! The one reconciler. Verbs differ only in the target and the policy that they give it. Nothing here
//! knows a component, a path or a unit by name.

mod apply;
mod policy;
mod reconciler;
mod report;
mod schedule;
mod target;

pub use self::policy::{Backoff, OnRefusal, Policy, Scope};
pub use self::reconciler::{Plan, Reconciler};
pub use self::report::{Failure, Report};
pub use self::schedule::run_in_order;
pub use self::target::Target;
