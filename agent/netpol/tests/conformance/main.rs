//! From the API's JSON to the verdict of the script that a node would load.
#![allow(clippy::unwrap_used)]

mod cluster;
mod kernel;
mod random;
mod reference;
mod scripts;
mod seeded;
mod updates;
