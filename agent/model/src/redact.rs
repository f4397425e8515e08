//! Takes secrets out of text that is going to other people.

use regex_lite::Regex;

const MARK: &str = "<removed>";
/// A shorter value would match harmless text.
const SHORTEST: usize = 6;

/// The value of a setting whose name says that it is secret, in YAML, JSON, TOML or a flag. Quotes
/// may be escaped, as they are where one format holds another.
const NAMED: &str = r#"(?i)\b(?:[\w-]*(?:password|passwd|secret|token|activation[_-]?code|secret[_-]?access[_-]?key|api[_-]?key|key-data|authorization)|auth)(?:\\*["'])?[ \t]*[:=][ \t]*\[?[ \t]*(?:\\*"([^"\n]*[^"\\\n])|'([^'\n]+)|([^\s"'\\,{}\[\]|>]+))"#;

/// Secrets that are known by their shape. The first group is the secret.
const SHAPES: [&str; 6] = [
    r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----)",
    r"://([^/\s]+:[^/\s]*)@",
    r"(k8s-aws-v1\.[\w-]+)",
    r"(eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)",
    r"(?:Bearer|Basic) ([\w.+/=-]{8,})",
    r"(?i)X-Amz-(?:Signature|Security-Token|Credential)=([^&\s]+)",
];

pub struct Redactor {
    patterns: Vec<Regex>,
    known: Vec<String>,
}

impl Redactor {
    /// `known` values are redacted wherever they appear. So is each secret that `settings` hold.
    pub fn new(known: impl IntoIterator<Item = String>, settings: &[String]) -> Self {
        let compile = |pattern| Regex::new(pattern).expect("the patterns are constants");
        let patterns: Vec<Regex> = SHAPES.into_iter().chain([NAMED]).map(compile).collect();
        let found = settings.iter().flat_map(|text| {
            let matches = patterns.iter().flat_map(|pattern| pattern.captures_iter(text));
            matches
                .filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.as_str().into()))
        });
        let credentials = settings.iter().flat_map(|text| registry_credentials(text));
        let mut known: Vec<String> = known.into_iter().chain(found).chain(credentials).collect();
        known.retain(|value| value.len() >= SHORTEST);
        known.sort_by_key(|value| std::cmp::Reverse(value.len()));
        Self { patterns, known }
    }

    pub fn clean(&self, text: &str) -> String {
        let text = self.known.iter().fold(text.to_owned(), |text, value| text.replace(value, MARK));
        self.patterns.iter().fold(text, |text, pattern| {
            let without = |groups: &regex_lite::Captures<'_>| {
                let mut spans = groups.iter().flatten().map(|group| group.range());
                let (whole, secret) = spans.next().zip(spans.next()).unwrap_or_default();
                [&text[whole.start..secret.start], MARK, &text[secret.end..whole.end]].concat()
            };
            pattern.replace_all(&text, without).into_owned()
        })
    }
}

/// Whether settings hold something that would be redacted. A switch is no secret, whatever its name.
pub fn has_secret(settings: &str) -> bool {
    let redactor = Redactor::new([], &[]);
    let matches = redactor.patterns.iter().flat_map(|pattern| pattern.captures_iter(settings));
    let mut values = matches.filter_map(|groups| groups.iter().skip(1).flatten().next());
    !registry_credentials(settings).is_empty()
        || values.any(|value| !matches!(value.as_str(), "true" | "false"))
}

/// The credentials and request headers in containerd's settings, whatever their names and quoting. Each
/// comes as it is, and as TOML and containerd's log escape it.
fn registry_credentials(text: &str) -> Vec<String> {
    fn walk(value: &toml::Value, is_secret: bool, found: &mut Vec<String>) {
        match value {
            toml::Value::String(text) if is_secret => found.push(text.clone()),
            toml::Value::Array(items) => items.iter().for_each(|item| walk(item, is_secret, found)),
            toml::Value::Table(table) => {
                for (key, inner) in table.iter().filter(|(key, _)| *key != "username") {
                    let begins = matches!(key.as_str(), "auth" | "auths" | "header" | "headers");
                    walk(inner, is_secret || begins, found);
                }
            }
            _ => {}
        }
    }
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"");
    let mut found = Vec::new();
    if let Ok(settings) = text.parse::<toml::Table>() {
        walk(&settings.into(), false, &mut found);
    }
    let mut spellings = Vec::new();
    for plain in found {
        // containerd logs its settings as Go's JSON, inside a quoted field.
        let json = escape(&plain).replace('&', "\\u0026");
        let json = json.replace('<', "\\u003c").replace('>', "\\u003e");
        spellings.extend([escape(&json), json, escape(&plain), plain]);
    }
    spellings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registry_credentials_are_redacted_whatever_their_names_and_quoting() {
        let settings = r#"
            [plugins.cri.registry]
            headers = { X-Tenant = ["first-value", "second-value"] }
            configs."a.test".auth = { username = "operator", password = "ab\"cd&ef\\gh" }
        "#;
        let redactor = Redactor::new([], &[settings.into()]);
        let logged = r#"config="{\"pw\":\"ab\\\"cd\\u0026ef\\\\gh\"}""#;
        let cleaned = redactor.clean(&format!("{settings}{logged}"));
        for part in ["first", "second", "cd", "gh"] {
            assert!(!cleaned.contains(part), "{cleaned}");
        }
        assert!(cleaned.contains("operator") && cleaned.contains("a.test"), "{cleaned}");
    }

    #[test]
    fn secrets_are_redacted_by_name_by_shape_and_by_value() {
        let redactor = Redactor::new(["known-value".into()], &["password = 'from a file'".into()]);
        for (text, expected) in [
            (
                "ssm: {activationCode: abc/123+x, activationId: 1}",
                "ssm: {activationCode: #, activationId: 1}",
            ),
            (r#"{"text": "auth = \"dTpw\"\n"}"#, r##"{"text": "auth = \"#\"\n"}"##),
            (r#""session_token": "a b""#, r##""session_token": "#""##),
            ("client-key-data: LS0tLS1C", "client-key-data: #"),
            (r#"X-Api-Key = ["abc"]"#, r##"X-Api-Key = ["#"]"##),
            ("Authorization = ['Basic dTpwdTpw']", "Authorization = ['#']"),
            ("HTTPS_PROXY=http://me:p@ss@proxy:3128/", "HTTPS_PROXY=http://#@proxy:3128/"),
            ("https: http://me@corp.test:pw@proxy", "https: http://#@proxy"),
            ("sent k8s-aws-v1.aHR0 and known-value from a file", "sent # and # #"),
            ("a\n-----BEGIN EC PRIVATE KEY-----\nx\n-----END EC PRIVATE KEY-----\nb", "a\n#\nb"),
            (r#""authorization": {"mode": "Webhook"}"#, r#""authorization": {"mode": "Webhook"}"#),
        ] {
            assert_eq!(redactor.clean(text).replace(MARK, "#"), expected);
        }
    }
}
