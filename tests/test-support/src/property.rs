//! Property and fuzz tests on `proptest`.
//!
//! The cases follow from `SEED` alone, which is 1 unless set, so the same command fails in the same
//! way. `EFFORT` multiplies the number of cases.

use std::cell::RefCell;
use std::fmt;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRunner};

/// What some shell, unit file, YAML or TOML would act on.
const METACHARACTERS: &[&str] = &[
    " ", "  ", "'", "\"", "\\", "$", "${HOME}", "$(id)", "`id`", "%n", "%%", "#", ";", "&", "|",
    "*", "?", "~", "!", "=", ":", ": ", "- ", ",", "[", "]", "{", "}", "<", ">", "\\n", "\\x41",
    "'''", "\"\"\"", "---", "é", "\u{a0}", "\u{2028}", "🦀", "\n", "\r\n", "\t", "\u{7f}",
    "\u{85}",
];
const EXTREME_NUMBERS: &[&str] = &["0", "-1", "4294967296", "1e999"];
const EXTREME_BYTES: &[u8] = &[0, 0x7f, 0x80, 0xff];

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

/// Gives mutated samples to a parser, which returns whether it accepted one. It must not panic, and
/// must accept some and refuse some, or the mutations have tested little.
#[track_caller]
pub fn fuzz(cases: u32, samples: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8]) -> bool) {
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    let mut accepted = 0;
    let mut refused = 0;
    check(cases, mutated(&samples), |Input(bytes)| {
        if parse(&bytes) {
            accepted += 1;
        } else {
            refused += 1;
        }
    });
    assert!(accepted > 0 && refused > 0, "{accepted} inputs were accepted and {refused} refused");
}

/// Prints as a byte string literal, ready to become a test of its own.
struct Input(Vec<u8>);

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

/// What happens to a short span of the input.
#[derive(Debug, Clone)]
enum Mutation {
    Delete,
    /// Everything from the span's start is cut off.
    Truncate,
    Repeat(usize),
    /// A part of any sample replaces the span.
    Splice {
        sample: Index,
        start: Index,
    },
    Insert(&'static str),
    Fill(u8),
    SetFirstByte(u8),
}

/// One of the samples, with up to four mutations.
fn mutated(samples: &[&[u8]]) -> impl Strategy<Value = Input> {
    let mutation = prop_oneof![
        3 => Just(Mutation::Delete),
        1 => Just(Mutation::Truncate),
        2 => (1..40usize).prop_map(Mutation::Repeat),
        2 => any::<(Index, Index)>().prop_map(|(sample, start)| Mutation::Splice { sample, start }),
        3 => select(METACHARACTERS).prop_map(Mutation::Insert),
        1 => select(EXTREME_NUMBERS).prop_map(Mutation::Insert),
        1 => select(EXTREME_BYTES).prop_map(Mutation::Fill),
        3 => any::<u8>().prop_map(Mutation::SetFirstByte),
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..24usize, mutation), 1..=4);
    (any::<Index>(), edits).prop_map(move |(sample, edits)| {
        let mut bytes = sample.get(samples).to_vec();
        for (start, length, mutation) in edits {
            let start = start.index(bytes.len() + 1);
            let end = bytes.len().min(start + length);
            mutation.apply(&mut bytes, start..end, samples);
        }
        Input(bytes)
    })
}

impl Mutation {
    fn apply(self, bytes: &mut Vec<u8>, span: std::ops::Range<usize>, samples: &[&[u8]]) {
        let start = span.start;
        let (replaced, with) = match self {
            Self::Delete => (span, Vec::new()),
            Self::Truncate => (start..bytes.len(), Vec::new()),
            Self::Repeat(count) => (start..start, bytes[span].repeat(count)),
            Self::Splice { sample, start } => {
                let other = sample.get(samples);
                let part = other.iter().skip(start.index(other.len() + 1)).take(60);
                (span, part.copied().collect())
            }
            Self::Insert(text) => (start..start, text.into()),
            Self::Fill(byte) => (span.clone(), vec![byte; span.len()]),
            Self::SetFirstByte(byte) => (start..bytes.len().min(start + 1), vec![byte]),
        };
        bytes.splice(replaced, with);
    }
}
