//! The property runner can fail, and says enough when it does.
#![allow(clippy::unwrap_used)]

use std::panic::{UnwindSafe, catch_unwind};

use nodegraft_test_support::property::{check, text};

fn failure(run: impl FnOnce() + UnwindSafe) -> String {
    *catch_unwind(run).unwrap_err().downcast::<String>().unwrap()
}

#[test]
fn a_failure_is_shrunk_and_the_same_on_each_run() {
    let run = || check(500, text(), |text| assert!(!text.contains('%')));
    let message = failure(run);
    let is_minimal = |text| message.contains(&format!("minimal failing input: {text:?}"));
    assert!(["%", "%n", "%%"].iter().any(is_minimal), "{message}");
    assert!(message.contains("replay it with SEED="), "{message}");

    let values = || {
        let mut values = Vec::new();
        check(20, text(), |text| values.push(text));
        values
    };
    assert_eq!(values(), values());
}
