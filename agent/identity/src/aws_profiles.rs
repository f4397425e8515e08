//! The profiles in the text of an AWS credentials file.

/// The lines of one profile, with its heading.
pub fn only(text: &str, name: &str) -> String {
    partition(text, name).0
}

/// All other lines.
pub fn without(text: &str, name: &str) -> String {
    partition(text, name).1
}

fn partition(text: &str, name: &str) -> (String, String) {
    let heading = format!("[{name}]");
    let mut inside = String::new();
    let mut outside = String::new();
    let mut is_inside = false;
    for line in text.lines() {
        if line.trim_start().starts_with('[') {
            is_inside = line.trim() == heading;
        }
        let part = if is_inside { &mut inside } else { &mut outside };
        part.extend([line, "\n"]);
    }
    (inside, outside)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_ends_at_the_next_heading() {
        let text = "# keys\n[default]\na = 1\n [work]\nb = 2";
        assert_eq!(only(text, "default"), "[default]\na = 1\n");
        assert_eq!(without(text, "default"), "# keys\n [work]\nb = 2\n");
    }
}
