//! The files that tell a package manager where NVIDIA's packages are, and which version to keep.

use crate::os::{Arch, Distro, Os, PackageManager};
use crate::render::HEADER;

const CUDA: &str = "developer.download.nvidia.com/compute/cuda/repos";
const TOOLKIT: &str = "nvidia.github.io/libnvidia-container";
const HELD: &str = "*nvidia* libcuda* libnv* libxnvctrl*";
const EPEL: &str = "https://dl.fedoraproject.org/pub/epel";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RepositoryFile {
    File { path: String, text: String },
    Key { path: String, url: String },
}

fn file(path: impl Into<String>, text: &str) -> RepositoryFile {
    RepositoryFile::File { path: path.into(), text: format!("{HEADER}{text}") }
}

fn is_known(sources: &[String], location: &str) -> bool {
    sources.iter().any(|line| line.contains(location))
}

/// apt refuses one repository under two keys, so the machine's own entry wins.
fn flat(name: &str, location: &str, key: String, known: &[String]) -> Vec<RepositoryFile> {
    if is_known(known, location.trim_end_matches("/$(ARCH)")) {
        return Vec::new();
    }
    let path = format!("/etc/apt/keyrings/nodegraft-{name}.asc");
    let line = format!("deb [signed-by={path}] https://{location} /\n");
    let list = file(format!("/etc/apt/sources.list.d/nodegraft-{name}.list"), &line);
    vec![RepositoryFile::Key { path, url: key }, list]
}

pub fn toolkit(os: &Os, known: &[String]) -> Vec<RepositoryFile> {
    let key = format!("https://{TOOLKIT}/gpgkey");
    if os.package_manager() == PackageManager::Apt {
        return flat("nvidia-toolkit", &format!("{TOOLKIT}/stable/deb/$(ARCH)"), key, known);
    }
    // NVIDIA signs this repository's index, which holds the packages' digests.
    let text = format!(
        "[nodegraft-nvidia-toolkit]\nname=NVIDIA Container Toolkit\n\
         baseurl=https://{TOOLKIT}/stable/rpm/$basearch\nrepo_gpgcheck=1\ngpgcheck=0\ngpgkey={key}\n"
    );
    vec![file("/etc/yum.repos.d/nodegraft-nvidia-toolkit.repo", &text)]
}

/// The host and path of NVIDIA's driver repository, and the URL of its key.
fn cuda(os: &Os, arch: Arch) -> (String, String) {
    let (family, key) = match (os.distro, os.release) {
        (Distro::Ubuntu, _) => ("ubuntu", "3bf863cc"),
        (Distro::Debian, 12) => ("debian", "3bf863cc"),
        (Distro::Debian, _) => ("debian", "8793F200"),
        (Distro::AmazonLinux, _) => ("amzn", "D42D0685"),
        (_, ..10) => ("rhel", "D42D0685"),
        _ => ("rhel", "CDF6BA43"),
    };
    let arch = if arch == Arch::Amd64 { "x86_64" } else { "sbsa" };
    let month = if os.distro == Distro::Ubuntu { "04" } else { "" };
    let location = format!("{CUDA}/{family}{}{month}/{arch}", os.release);
    let key = format!("https://{location}/{key}.pub");
    (location, key)
}

pub fn nvidias_for_debian(os: &Os, arch: Arch, known: &[String]) -> Vec<RepositoryFile> {
    let (location, key) = cuda(os, arch);
    flat("nvidia", &location, key, known)
}

/// Ubuntu's archive lacks nvlsm. The driver must still come from there, so this pin is read first.
pub fn nvlsm_for_ubuntu(os: &Os, arch: Arch, known: &[String]) -> Vec<RepositoryFile> {
    let mut sources = nvidias_for_debian(os, arch, known);
    let origin = "Pin: origin developer.download.nvidia.com";
    let pin = format!(
        "Package: {HELD}\n{origin}\nPin-Priority: -1\n\nPackage: *\n{origin}\nPin-Priority: 100\n"
    );
    let is_ours = !sources.is_empty();
    if is_ours {
        sources.push(file("/etc/apt/preferences.d/nodegraft-cuda", &pin));
    }
    sources
}

/// Repeats the machine's own entries for Debian's archive with the components that they lack. So
/// its mirror is used, and its key, as in [`flat`].
pub fn debians_non_free(os: &Os, known: &[String]) -> Vec<RepositoryFile> {
    let has = |component| {
        known.iter().flat_map(|line| line.split_whitespace()).any(|word| word == component)
    };
    if has("non-free") && has("contrib") {
        return Vec::new();
    }
    let lines = known.iter().filter_map(|line| non_free_line(os, line));
    let stanzas = known.split(|line| line.trim().is_empty());
    let stanzas = stanzas.filter_map(|stanza| non_free_stanza(os, stanza));
    let texts = [("list", lines.collect::<String>()), ("sources", stanzas.collect())];
    let texts = texts.into_iter().filter(|(_, text)| !text.is_empty());
    texts
        .map(|(kind, text)| file(format!("/etc/apt/sources.list.d/nodegraft-nvidia.{kind}"), &text))
        .collect()
}

/// What an entry lacks, if it is for Debian's archive. Other repositories bring keys of their own.
fn lacking(os: &Os, entry: &str, suites: &str, components: &str) -> Option<String> {
    let lists = |list: &str, word: &str| list.split_whitespace().any(|entry| entry == word);
    let is_debians = [os.codename, "stable"].iter().any(|suite| lists(suites, suite))
        && lists(components, "main")
        && (entry.contains("debian-archive") || !entry.to_lowercase().contains("signed-by"))
        && !entry.contains("cdrom:")
        // Credentials must not be copied into a world-readable file.
        && !entry.contains('@');
    let wanted = ["contrib", "non-free", "non-free-firmware"].into_iter();
    let lacking: Vec<_> = wanted.filter(|name| !lists(components, name)).collect();
    if is_debians { Some(lacking.join(" ")) } else { None }
}

fn non_free_line(os: &Os, line: &str) -> Option<String> {
    let words: Vec<_> = line.split('#').next()?.split_whitespace().collect();
    let ["deb", rest @ ..] = &words[..] else { return None };
    let options = rest.iter().position(|word| word.ends_with(']')).map_or(0, |last| last + 1);
    let (start, components) = rest.split_at_checked(options + 2)?;
    let lacking = lacking(os, line, start.last()?, &components.join(" "))?;
    Some(format!("deb {} {lacking}\n", start.join(" ")))
}

fn non_free_stanza(os: &Os, lines: &[String]) -> Option<String> {
    let field = |name| lines.iter().find_map(|line| line.strip_prefix(name));
    let entry = lines.join("\n");
    let components = field("Components:")?;
    let lacking = lacking(os, &entry, field("Suites:")?, components)?;
    let old = format!("Components:{components}");
    let new = format!("Components: {lacking}");
    Some(entry.replace(&old, &new) + "\n\n")
}

/// `version` is a glob. The priority beats every repository's, and stops short of a downgrade.
pub fn apt_hold(version: &str) -> RepositoryFile {
    let text = format!("Package: {HELD}\nPin: version {version}\nPin-Priority: 999\n");
    file("/etc/apt/preferences.d/nodegraft-nvidia", &text)
}

/// Keeps the metapackages that bring new kernels at the installed version.
pub fn apt_kernel_hold(series: &[String]) -> RepositoryFile {
    let names =
        series.iter().map(|name| format!("linux-{name} linux-image-{name} linux-headers-{name}"));
    let names = Vec::from_iter(names).join(" ");
    let text = format!("Package: {names}\nPin: release a=now\nPin-Priority: 999\n");
    file("/etc/apt/preferences.d/nodegraft-kernel", &text)
}

/// The repository shows only one `version`, a glob. That selects the branch and holds the set, on
/// systems with module streams and without, and leaves no state in dnf.
pub fn nvidias_for_dnf(os: &Os, arch: Arch, version: &str) -> RepositoryFile {
    let (location, key) = cuda(os, arch);
    let release = os.release;
    let mut text = format!(
        "[nodegraft-nvidia]\nname=NVIDIA driver\nbaseurl=https://{location}\n\
         includepkgs=*-{version},kmod-nvidia-{version}-*,nvlsm,dkms,nvidia-driver-selinux\n\
         module_hotfixes=1\npriority=10\ngpgcheck=1\ngpgkey={key}\n"
    );
    if os.is_enterprise_linux() {
        text += &format!(
            "\n[nodegraft-dkms]\nname=DKMS from EPEL\nbaseurl={EPEL}/{release}/Everything/$basearch\n\
             includepkgs=dkms\ngpgcheck=1\ngpgkey={EPEL}/RPM-GPG-KEY-EPEL-{release}\n"
        );
    }
    file("/etc/yum.repos.d/nodegraft-nvidia.repo", &text)
}
