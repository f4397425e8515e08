//! Tells when an operation on a stack has ended. `DescribeStacks` is eventually consistent: at first it
//! may give the status from before the operation, or no stack at all.

use std::collections::BTreeSet;

use aws::cloudformation::{Stack, StackEvent};

/// After so many readings in a row that no event bears out, the status counts all the same. A stack
/// that was deleted already has no new event.
const PATIENCE: u32 = 60;

pub struct StackOperation<'a> {
    stack_name: &'a str,
    seen: BTreeSet<String>,
    /// By the newest event of the stack itself.
    status: Option<String>,
    doubtful_readings: u32,
    /// The first resource that has failed.
    pub failure: Option<StackEvent>,
}

impl<'a> StackOperation<'a> {
    /// One that begins after the `past` events.
    pub fn after(stack_name: &'a str, past: &[StackEvent]) -> Self {
        let seen = past.iter().map(|event| event.id.clone()).collect();
        Self { stack_name, seen, status: None, doubtful_readings: 0, failure: None }
    }

    /// One that another run has begun, and that may have ended with these events.
    pub fn under_way(stack_name: &'a str, events: Vec<StackEvent>) -> Self {
        let mut operation = Self::after(stack_name, &[]);
        operation.take_in(events);
        operation
    }

    /// `events` has the newest first. It gives the new ones that say that a resource is done, oldest first.
    pub fn take_in(&mut self, events: Vec<StackEvent>) -> Vec<StackEvent> {
        let mut done = Vec::new();
        for event in events.into_iter().rev().filter(|event| self.seen.insert(event.id.clone())) {
            if event.resource == self.stack_name {
                self.status = Some(event.status);
            } else if !event.status.ends_with("_IN_PROGRESS") {
                done.push(event);
            }
        }
        let failed = done.iter().find(|event| event.status.ends_with("_FAILED"));
        self.failure = self.failure.take().or(failed.cloned());
        done
    }

    pub fn has_ended(&mut self, stack: Option<&Stack>) -> bool {
        if stack.is_some_and(Stack::is_in_progress) {
            self.doubtful_readings = 0;
            return false;
        }
        self.doubtful_readings += 1;
        stack.is_some_and(|stack| self.status.as_ref() == Some(&stack.status))
            || self.doubtful_readings > PATIENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(status: &str) -> Stack {
        Stack { id: "id".into(), status: status.into(), outputs: [].into() }
    }

    fn event(id: &str, resource: &str, status: &str) -> StackEvent {
        StackEvent { id: id.into(), resource: resource.into(), status: status.into(), reason: None }
    }

    #[test]
    fn the_status_of_the_update_before_does_not_end_this_one() {
        let complete = stack("UPDATE_COMPLETE");
        let mut events = vec![event("old", "s", "UPDATE_COMPLETE")];
        let mut operation = StackOperation::after("s", &events);
        for new in [event("1", "s", "UPDATE_IN_PROGRESS"), event("2", "s", "UPDATE_COMPLETE")] {
            operation.take_in(events.clone());
            assert!(!operation.has_ended(Some(&complete)));
            events.insert(0, new);
        }
        operation.take_in(events);
        assert!(!operation.has_ended(Some(&stack("CREATE_COMPLETE"))));
        assert!(operation.has_ended(Some(&complete)));
    }

    #[test]
    fn a_stack_that_stays_missing_or_has_no_new_event_is_not_awaited_for_ever() {
        for reading in [None, Some(stack("DELETE_COMPLETE"))] {
            let mut operation = StackOperation::after("s", &[]);
            let readings = (0..1000).position(|_| operation.has_ended(reading.as_ref()));
            assert_eq!(readings, Some(PATIENCE as usize));
        }
    }

    #[test]
    fn one_that_has_ended_before_it_is_followed_is_not_awaited() {
        let mut operation =
            StackOperation::under_way("s", vec![event("1", "s", "CREATE_COMPLETE")]);
        assert!(operation.has_ended(Some(&stack("CREATE_COMPLETE"))));
    }

    #[test]
    fn the_first_failure_is_kept() {
        let mut operation = StackOperation::after("s", &[]);
        let first = event("1", "Role", "CREATE_FAILED");
        operation.take_in(vec![event("2", "Bucket", "CREATE_FAILED"), first.clone()]);
        operation.take_in(vec![event("3", "Role", "DELETE_FAILED")]);
        assert_eq!(operation.failure, Some(first));
    }
}
