//! The property runner can fail, and says enough when it does.
#![allow(clippy::unwrap_used)]

use std::panic::{UnwindSafe, catch_unwind};

use nodegraft_test_support::property::{check, fuzz, text};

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

#[test]
fn a_parser_that_panics_is_shown_its_input() {
    let message = failure(|| fuzz(500, &["abcdef"], |bytes| bytes[4] == b'e'));
    assert!(message.contains("minimal failing input: b\""), "{message}");
}

#[test]
fn a_parser_that_refuses_everything_has_not_been_tested() {
    assert!(failure(|| fuzz(10, &["abcdef"], |_| false)).starts_with("0 inputs were accepted"));
}
