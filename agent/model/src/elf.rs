//! Reads a binary's headers: whether it can be sent to another machine, and what it carries.

use crate::os::Arch;

const INTERPRETER: u64 = 3;

fn field(binary: &[u8], at: usize, size: usize) -> Option<u64> {
    let bytes = binary.get(at..at.checked_add(size)?)?;
    Some(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

/// The content of the section of this name.
pub fn section<'a>(binary: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let number = |at, size| usize::try_from(field(binary, at, size)?).ok();
    // The section header table: `e_shoff`, `e_shentsize` and `e_shnum`.
    let start = number(40, 8)?;
    let size = number(58, 2)?;
    let count = number(60, 2)?;
    let header = |index: usize| start.checked_add(index * size).filter(|&at| at < binary.len());
    let content = |at: usize| binary.get(number(at + 24, 8)?..)?.get(..number(at + 32, 8)?);
    let names = content(header(number(62, 2)?)?)?;
    let name_at = |at| names.get(number(at, 4)?..)?.split(|&byte| byte == 0).next();
    (0..count).filter_map(header).find(|&at| name_at(at) == Some(name.as_bytes())).and_then(content)
}

/// The architecture of a static Linux binary. A dynamic one would need this machine's libraries.
pub fn static_architecture(binary: &[u8]) -> Option<Arch> {
    let number = |at, size| field(binary, at, size);
    // The magic number, then 64 bits and little-endian.
    if !binary.starts_with(b"\x7fELF\x02\x01") {
        return None;
    }
    // The segment header table: `e_phoff`, `e_phentsize` and `e_phnum`.
    let start = number(32, 8)?;
    let size = number(54, 2)?;
    let count = number(56, 2)?;
    for header in 0..count {
        let kind = number(start.checked_add(header * size)?.try_into().ok()?, 4)?;
        if kind == INTERPRETER {
            return None;
        }
    }
    match number(18, 2)? {
        62 => Some(Arch::Amd64),
        183 => Some(Arch::Arm64),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binary(machine: u8, last_header: u8) -> Vec<u8> {
        let mut bytes = vec![0; 64 + 2 * 56];
        bytes[..6].copy_from_slice(b"\x7fELF\x02\x01");
        for (at, value) in [(18, machine), (32, 64), (54, 56), (56, 2), (120, last_header)] {
            bytes[at] = value;
        }
        bytes
    }

    #[test]
    fn a_section_is_found_by_its_whole_name() {
        // Two headers from byte 64, the names from 192, and the second section from 200.
        let mut bytes = vec![0; 192];
        let file_header = [(40, 64), (58, 64), (60, 2)];
        let section_headers = [(88, 192), (96, 8), (128, 1), (152, 200), (160, 4)];
        for (at, value) in file_header.into_iter().chain(section_headers) {
            bytes[at] = value;
        }
        bytes.extend(b"\0.inner\0data");
        assert_eq!(section(&bytes, ".inner"), Some(&b"data"[..]));
        assert_eq!(section(&bytes, ".in"), None);
        assert_eq!(section(&bytes[..202], ".inner"), None);
    }

    #[test]
    fn only_a_whole_static_binary_has_an_architecture() {
        assert_eq!(static_architecture(&binary(62, 1)), Some(Arch::Amd64));
        assert_eq!(static_architecture(&binary(183, 1)), Some(Arch::Arm64));
        for other in [&binary(62, 3), &binary(40, 1), &binary(62, 1)[..100], b"#!/bin/sh\n"] {
            assert_eq!(static_architecture(other), None);
        }
    }
}
