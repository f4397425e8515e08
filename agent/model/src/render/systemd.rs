//! Quoting for systemd.

/// One line of an `EnvironmentFile` whose variable a unit expands as `$NAME`.
///
/// systemd unquotes twice: once when it reads the file, and once when it splits the value into
/// arguments. Each argument comes out of both unchanged. None may hold a line break.
pub fn arguments_line(name: &str, arguments: impl IntoIterator<Item = String>) -> String {
    let word = |argument: String| {
        if argument.contains([' ', '"', '\'', '\\']) { quoted(&argument, "\"\\") } else { argument }
    };
    let words: Vec<String> = arguments.into_iter().map(word).collect();
    variable_line(name, &words.join(" "))
}

/// One line of an `EnvironmentFile`. The value may hold no line break.
pub fn variable_line(name: &str, value: &str) -> String {
    format!("{name}={}\n", quoted(value, "\"\\$`"))
}

fn quoted(text: &str, special: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if special.contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    format!("\"{escaped}\"")
}
