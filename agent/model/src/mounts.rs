//! Reads the kernel's table of mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone)]
pub struct Mount {
    pub point: PathBuf,
    /// The type of its file system.
    pub kind: String,
    /// Those of the mount, and then those of its file system.
    pub options: Vec<String>,
}

/// The mounts in `/proc/self/mountinfo`, in its order. One path may come several times.
pub fn parse(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
        let [_, _, _, _, point, own_options, ..] = fields[..] else { return None };
        // Any number of optional fields comes before the hyphen.
        let [.., b"-", kind, _source, shared_options] = fields[..] else { return None };
        let options = [own_options, shared_options].join(&b',');
        Some(Mount {
            point: unescape(point),
            kind: String::from_utf8_lossy(kind).into_owned(),
            options: String::from_utf8_lossy(&options).split(',').map(Into::into).collect(),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The mount that has `path`, in which no link may be left.
pub fn holding<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    // Of several on one point, the last is on top.
    above.max_by_key(|mount| mount.point.components().count())
}

/// Their points alone. Unlike [`parse`], this passes over no line that has one.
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
    fn a_path_is_on_the_topmost_of_the_deepest_mounts() {
        let table = b"2 1 8:2 / /var rw shared:1 master:2 - xfs /dev/b rw\n1 0 8:1 / / rw - ext4 /dev/a rw\n\
            3 2 0:9 / /var rw,noexec - tmpfs t ro,size=1k\n4 1 0:8 / /variant rw - nfs4 a:/b rw\n";
        let mounts = parse(table);
        let found = holding(&mounts, Path::new("/var/lib")).unwrap();
        assert_eq!(found.kind, "tmpfs");
        assert_eq!(found.options, ["rw", "noexec", "ro", "size=1k"]);
        assert_eq!(holding(&mounts, Path::new("/vary")).unwrap().kind, "ext4");
    }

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
