//! Switches the swap lines of fstab off and on, and leaves every other byte as it is.

const MARK: &[u8] = b"#nodegraft:swap-off# ";

fn lines(fstab: &[u8]) -> impl Iterator<Item = &[u8]> {
    fstab.split_inclusive(|&b| b == b'\n')
}

fn is_swap(line: &[u8]) -> bool {
    let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
    fields.next().is_some_and(|first| !first.starts_with(b"#")) && fields.nth(1) == Some(b"swap")
}

pub fn has_swap(fstab: &[u8]) -> bool {
    lines(fstab).any(is_swap)
}

pub fn has_disabled_swap(fstab: &[u8]) -> bool {
    lines(fstab).any(|line| line.starts_with(MARK))
}

pub fn disable_swap(fstab: &[u8]) -> Vec<u8> {
    lines(fstab).flat_map(|line| [if is_swap(line) { MARK } else { b"" }, line].concat()).collect()
}

pub fn restore_swap(fstab: &[u8]) -> Vec<u8> {
    lines(fstab).flat_map(|line| line.strip_prefix(MARK).unwrap_or(line)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FSTAB: &[u8] = b"# swap was on /dev/sda3 \xff\nUUID=1 / ext4 defaults 0 1\n\
        /dev/swap /srv/swap xfs defaults\n#/old none swap sw\n\t/swap.img\tnone\tswap\tsw\t0\t0";

    #[test]
    fn only_live_swap_lines_are_disabled() {
        let disabled = disable_swap(FSTAB);
        assert_eq!(disabled.len(), FSTAB.len() + MARK.len());
        assert!(has_swap(FSTAB) && !has_swap(&disabled) && has_disabled_swap(&disabled));
        assert_eq!(disable_swap(&disabled), disabled);
    }

    #[test]
    fn restoring_gives_the_same_bytes_back() {
        assert_eq!(restore_swap(&disable_swap(FSTAB)), FSTAB);
    }
}
