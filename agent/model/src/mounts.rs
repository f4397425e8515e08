//! Reads the kernel's table of mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The mount points in `/proc/self/mountinfo`, in its order. One path may come several times.
pub fn points(table: &[u8]) -> Vec<PathBuf> {
    let lines = table.split(|&byte| byte == b'\n');
    lines.filter_map(|line| line.split(|&byte| byte == b' ').nth(4)).map(unescape).collect()
}

/// The kernel writes a space, tab, line break or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        if first == b'\\'
            && let Some((digits, after)) = rest.split_at_checked(3)
            && let Some(byte) = octal(digits)
        {
            bytes.push(byte);
            field = after;
        } else {
            bytes.push(first);
            field = rest;
        }
    }
    OsString::from_vec(bytes).into()
}

fn octal(digits: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()
}

/// The points inside `directory`, deepest first. The directory itself is not among them.
pub fn below(mut points: Vec<PathBuf>, directory: &Path) -> Vec<PathBuf> {
    points.retain(|point| point.starts_with(directory) && point != directory);
    points.sort_by_key(|point| std::cmp::Reverse(point.components().count()));
    points
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_odd_names_below_a_directory_and_not_beside_it() {
        let table = b"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 8:2 / /k rw - ext4 /dev/b rw\n\
            3 2 8:1 /etc /k/a\\040b rw shared:1 - ext4 /dev/a rw\n4 1 0:9 / /k2/x rw - tmpfs t rw\n\
            5 3 0:8 / /k/a\\040b/\\134\\012\xff rw - tmpfs t rw\n";
        let expected = [&b"/k/a b/\\\n\xff"[..], b"/k/a b"];
        let expected = expected.map(|path| PathBuf::from(OsString::from_vec(path.into())));
        assert_eq!(below(points(table), Path::new("/k")), expected);
    }
}
