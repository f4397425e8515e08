//! Property tests on `proptest`.
//!
//! The cases follow from `SEED` alone, which is 1 unless set, so the same command fails in the same
//! way. `EFFORT` multiplies the number of cases.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRunner};

/// What some shell, unit file, YAML or TOML would act on.
const METACHARACTERS: &[&str] = &[
    " ", "  ", "'", "\"", "\\", "$", "${HOME}", "$(id)", "`id`", "%n", "%%", "#", ";", "&", "|",
    "*", "?", "~", "!", "=", ":", ": ", "- ", ",", "[", "]", "{", "}", "<", ">", "\\n", "\\x41",
    "'''", "\"\"\"", "---", "é", "\u{a0}", "\u{2028}", "🦀", "\n", "\r\n", "\t", "\u{7f}",
    "\u{85}",
];

fn setting(name: &str) -> u32 {
    std::env::var(name).map_or(1, |text| text.parse().expect("SEED and EFFORT are whole numbers"))
}

/// Runs `test` on that many values. If it panics, this reports the smallest failing value that
/// shrinking finds, and how to replay the run.
#[track_caller]
pub fn check<S: Strategy>(cases: u32, strategy: S, test: impl FnMut(S::Value)) {
    let seed = setting("SEED");
    let effort = setting("EFFORT");
    let mut runner = TestRunner::new(ProptestConfig {
        cases: cases.saturating_mul(effort),
        rng_seed: RngSeed::Fixed(seed.into()),
        // The default, ChaCha, would take most of an unoptimised test's time.
        rng_algorithm: RngAlgorithm::XorShift,
        max_shrink_iters: 1000,
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let test = RefCell::new(test);
    let result = runner.run(&strategy, |value| {
        test.borrow_mut()(value);
        Ok(())
    });
    if let Err(failure) = result {
        panic!("{failure}\nreplay it with SEED={seed} EFFORT={effort}");
    }
}

/// Any text but NUL, which no argument or file name can hold.
pub fn text() -> impl Strategy<Value = String> {
    let alphanumerics = vec!['a'..='z', 'A'..='Z', '0'..='9'];
    let piece = prop_oneof![
        2 => prop::char::ranges(alphanumerics.into()).prop_map(String::from),
        5 => select(METACHARACTERS).prop_map(String::from),
        1 => prop::char::range('\u{1}', char::MAX).prop_map(String::from),
    ];
    prop::collection::vec(piece, 0..=12).prop_map(|pieces| pieces.concat())
}
