//! Fuzzes the parser that `PARSER` names, after adding its seeds to the folder `CORPUS`.
//! Without a name, it lists them.
#![no_main]
#![allow(clippy::print_stdout)]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use nodegraft_fuzz::{PARSERS, Parser};

static CHOSEN: LazyLock<&Parser> = LazyLock::new(|| {
    let Ok(name) = env::var("PARSER") else {
        PARSERS.iter().for_each(|parser| println!("{}", parser.name));
        process::exit(0);
    };
    PARSERS.iter().find(|parser| parser.name == name).expect("PARSER names a parser")
});

fn write_seeds() {
    let seeds = (CHOSEN.seeds)();
    let Some(corpus) = env::var_os("CORPUS") else { return };
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed)
            .expect("CORPUS is a folder");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (CHOSEN.check)(input);
});
