//! `cloud-init`: user data that fetches nodegraft and starts its daemon, which then joins.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use model::config::{Activation, Bootstrap, Config, Credential, Provider};
use model::{Digest, Problem, Result, paths, shell};

/// EC2's limit, which is the lowest of the large clouds'.
const MAX_BYTES: usize = 16 << 10;

/// `url` is where the machine downloads the nodegraft that has `digest`. Secrets and missing files
/// are logged as warnings.
pub fn render(config: &Config, url: &DownloadUrl, digest: &Digest) -> String {
    let script = fetch_script(url.0.as_str(), digest, &proxy_lines(config));
    let unit = (paths::AGENT_UNIT, include_str!("../../../systemd/nodegraft.service"));
    let files = [(paths::CONFIG, 0o600, config.text.expose())];
    let mut text = user_data_for(unit, &script, &files, false);
    if text.len() >= MAX_BYTES {
        text = user_data_for(unit, &script, &files, true);
    }
    if text.len() >= MAX_BYTES {
        tracing::warn!(
            "the user data has {} bytes, and EC2 takes {MAX_BYTES}: the configuration has {} before compression. \
             Move its largest settings into the machine's image",
            text.len() + 1,
            config.text.expose().len()
        );
    }
    warn_about(config);
    text
}

/// `more_lines` run before the download.
pub(crate) fn fetch_script(url: &str, digest: &Digest, more_lines: &str) -> String {
    include_str!("../../../cloud-init/fetch.sh").replace("@SHA256@", digest.as_str()).replacen(
        "'@URL@'",
        &(shell::quote(url) + more_lines),
        1,
    )
}

/// Writes the files, and starts the unit of this name and text once the script has fetched nodegraft.
pub(crate) fn user_data_for(
    (name, unit): (&str, &str),
    script: &str,
    files: &[(&str, u32, &str)],
    compressed: bool,
) -> String {
    let path = paths::unit_file(name);
    let own = [
        ("/etc/nodegraft/fetch.sh", 0o600, script),
        (&format!("{path}.d/10-fetch.conf"), 0o644, include_str!("../../../cloud-init/fetch.conf")),
        (&path, 0o644, unit),
    ];
    user_data(name, &[files, &own].concat(), compressed)
}

/// The download takes the proxy that the node's traffic will.
fn proxy_lines(config: &Config) -> String {
    let Some(proxy) = &config.proxy else { return String::new() };
    let variables = proxy.variables().into_iter();
    let exported =
        variables.map(|(name, value)| format!("\nexport {name}={}", shell::quote(value.expose())));
    exported
        .chain(proxy.ca_file.iter().map(|path| format!("\nca_file={}", shell::quote(path))))
        .collect()
}

/// A URL that the fetch script can hold.
pub struct DownloadUrl(url::Url);

impl DownloadUrl {
    pub fn parse(text: &str) -> Result<Self> {
        let is_plain = |url: &url::Url| {
            matches!(url.scheme(), "http" | "https") && !url.as_str().contains(['"', '\\'])
        };
        url::Url::parse(text).ok().filter(is_plain).map(Self).ok_or_else(|| {
            Problem::new(
                "cannot use --url",
                "it is not a plain http:// or https:// URL",
                "Give the address from which the machine can download the static nodegraft.",
            )
        })
    }
}

fn warn_about(config: &Config) {
    let of_registries = config.containerd.registries.values().flat_map(|entry| &entry.ca_file);
    for path in config.proxy.iter().flat_map(|proxy| &proxy.ca_file).chain(of_registries) {
        tracing::warn!("the user data does not bring {path}; the machine joins once that is there");
    }
    let urls = config.proxy.iter().flat_map(|proxy| [&proxy.https, &proxy.http]);
    if urls.flatten().any(|url| url.expose().contains('@')) {
        tracing::warn!("the user data holds a secret, the proxy's credentials");
    }
    match &config.provider {
        Provider::Ssm(Activation { code: Credential::Given(_), .. }) => tracing::warn!(
            "the user data holds a secret, the activation code. Whoever can read the machine's metadata can \
             register with it, so give the activation a short life and few registrations"
        ),
        Provider::Token(Bootstrap { token: Credential::Given(_), .. }) => tracing::warn!(
            "the user data holds a secret, the bootstrap token. Whoever can read the machine's metadata can \
             join with it, so give it a short life"
        ),
        Provider::Ssm(Activation { code: Credential::File(path), .. })
        | Provider::Token(Bootstrap { token: Credential::File(path), .. }) => {
            tracing::warn!(
                "the user data does not bring {path}; the machine joins once that is there"
            )
        }
        Provider::RolesAnywhere { settings, .. } => tracing::warn!(
            "the user data does not bring {} and {}; the machine joins once those are there. It holds a secret if you add the key",
            settings.certificate_path,
            settings.private_key_path
        ),
    }
}

/// Each file is a path, a mode and a text. cloud-init writes them on the first boot alone and does
/// not sync them, so a power cut would lose them for good.
fn user_data(unit: &str, files: &[(&str, u32, &str)], compressed: bool) -> String {
    let entries = files.iter().map(|(path, mode, text)| {
        format!("  - path: {path}\n    permissions: \"{mode:04o}\"\n{}", content(text, compressed))
    });
    format!(
        "#cloud-config\nwrite_files:\n{}runcmd:\n  - [systemctl, daemon-reload]\n  \
         - [systemctl, enable, {unit}]\n  - [sync]\n  - [systemctl, start, --no-block, {unit}]",
        entries.collect::<String>(),
    )
}

/// A text stays readable where YAML is sure to give back the same bytes.
fn content(text: &str, compressed: bool) -> String {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n'))
        && text.starts_with(|first: char| first.is_ascii_graphic())
        && text.ends_with('\n')
        && text.trim_end().len() + 1 == text.len();
    if is_plain && !compressed {
        let lines = text
            .lines()
            .map(|line| if line.is_empty() { "\n".into() } else { format!("      {line}\n") });
        return format!("    content: |\n{}", lines.collect::<String>());
    }
    let mut gzip = GzEncoder::new(Vec::new(), Compression::best());
    let bytes = gzip.write_all(text.as_bytes()).and_then(|()| gzip.finish());
    let encoded = BASE64_STANDARD.encode(bytes.expect("memory takes every write"));
    format!("    encoding: gz+b64\n    content: {encoded}\n")
}

#[cfg(test)]
mod tests {
    use std::io::read_to_string;

    use super::*;

    #[test]
    fn any_text_comes_out_of_user_data_unchanged() {
        test_support::property::check(
            500,
            [(); 3].map(|()| test_support::property::text()),
            |lines| {
                let lines = lines.map(|line| line + "\n").concat();
                let ascii = lines.replace(|c: char| c != '\n' && !matches!(c, ' '..='~'), "");
                for text in [lines, ascii] {
                    let data = user_data("a.service", &[("/a", 0o600, &text)], false);
                    let file = &serde_yaml::from_str::<serde_json::Value>(&data).unwrap()["write_files"]
                        [0];
                    let mut content = file["content"].as_str().unwrap().to_owned();
                    if file["encoding"] == "gz+b64" {
                        let compressed = BASE64_STANDARD.decode(content).unwrap();
                        content =
                            read_to_string(flate2::read::GzDecoder::new(&compressed[..])).unwrap();
                    }
                    assert_eq!(content, text);
                }
            },
        );
    }
}
