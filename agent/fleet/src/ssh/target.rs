//! The machines that the command line names.

use std::net::Ipv6Addr;
use std::num::NonZeroU16;
use std::path::PathBuf;

use artifacts::files::Explain;
use model::{Problem, Result};

use super::hosts_file::{self, Placement};

/// The hosts that a command names, and how to reach them.
#[derive(Default)]
pub struct SshOptions {
    /// Each as `[USER@]HOST[:PORT]`.
    pub hosts: Vec<String>,
    pub hosts_file: Option<PathBuf>,
    pub username: Option<String>,
    pub key: Option<PathBuf>,
    pub port: Option<NonZeroU16>,
    pub accept_new_host_keys: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    /// As it was written.
    pub name: String,
    pub host: String,
    pub user: Option<String>,
    pub port: Option<NonZeroU16>,
    pub key: Option<PathBuf>,
    pub accept_new_host_keys: bool,
    pub placement: Placement,
}

/// ssh puts these into the commands of its configuration, and would take a leading hyphen for a flag.
fn is_name(text: &str, also: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c) || also.contains(c);
    !text.is_empty() && !text.starts_with('-') && text.chars().all(allowed)
}

impl Target {
    /// In the order given, each once.
    pub fn all(options: &SshOptions) -> Result<Vec<Self>> {
        if let Some(key) = &options.key {
            std::fs::File::open(key).or_explain("read the SSH key", key)?;
        }
        let mut named = Vec::new();
        for name in &options.hosts {
            named.push(Self::parse(name, options).map_err(|cause| unusable(name, "", cause))?);
        }
        if let Some(path) = &options.hosts_file {
            for entry in hosts_file::read(path)? {
                let location = format!(" on line {} of {}", entry.line, path.display());
                let (name, placement) = entry.split().map_err(|cause| {
                    let fix = "Write it like admin@192.0.2.7 zone=rack-a label=KEY=VALUE.";
                    Problem::new(format!("cannot use the host{location}"), cause, fix)
                })?;
                let target = Self::parse(name, options);
                let target = target.map_err(|cause| unusable(name, &location, cause))?;
                named.push(Self { placement, ..target });
            }
        }
        let mut all: Vec<Self> = Vec::new();
        for target in named {
            let is_same =
                |other: &&mut Self| other.host == target.host && other.port == target.port;
            match all.iter_mut().find(is_same) {
                Some(first) => first.merge(target.placement)?,
                None => all.push(target),
            }
        }
        if all.is_empty() {
            return Err(Problem::new(
                "there is no host",
                "the file lists none",
                "Put one on each line.",
            ));
        }
        Ok(all)
    }

    /// For a host that is named again.
    fn merge(&mut self, again: Placement) -> Result<()> {
        if self.placement == Placement::default() {
            self.placement = again;
        } else if again != Placement::default() && again != self.placement {
            let what = format!("cannot use the host {:?}", self.name);
            let cause = "two lines give it different zones or labels";
            return Err(Problem::new(what, cause, "Keep one line for it."));
        }
        Ok(())
    }

    /// The error is the cause alone.
    fn parse(name: &str, options: &SshOptions) -> Result<Self, &'static str> {
        let (user, address) = match name.rsplit_once('@') {
            Some((user, address)) => (Some(user), address),
            None => (options.username.as_deref(), name),
        };
        let (host, port) = split_port(address)?;
        if !is_name(host, "") && !is_ipv6(host) {
            return Err("it is neither a host name nor an IP address");
        }
        if user.is_some_and(|user| !is_name(user, "@")) {
            return Err("its user name is not one that SSH takes");
        }
        let port = port.map(str::parse).transpose();
        let port = port.map_err(|_| "its port is not a number from 1 to 65535")?;
        Ok(Self {
            name: name.to_owned(),
            host: host.to_owned(),
            user: user.map(Into::into),
            port: port.or(options.port),
            key: options.key.clone(),
            accept_new_host_keys: options.accept_new_host_keys,
            placement: Placement::default(),
        })
    }
}

fn is_ipv6(text: &str) -> bool {
    text.parse::<Ipv6Addr>().is_ok()
}

/// Also takes the brackets off an IPv6 address.
fn split_port(address: &str) -> Result<(&str, Option<&str>), &'static str> {
    if is_ipv6(address) {
        return Ok((address, None));
    }
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') => (host, Some(port)),
        _ => (address, None),
    };
    if !host.contains(['[', ']']) {
        return Ok((host, port));
    }
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inside) if is_ipv6(inside) => Ok((inside, port)),
        _ => Err("brackets are only for an IPv6 address"),
    }
}

fn unusable(name: &str, location: &str, cause: &str) -> Problem {
    Problem::new(
        format!("cannot use the host {name:?}{location}"),
        cause,
        "Write it as HOST, USER@HOST or USER@HOST:PORT, with an IPv6 address in brackets.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str) -> Result<String, &'static str> {
        let Target { user, host, port, .. } = Target::parse(name, &SshOptions::default())?;
        Ok(format!("{} {host} {}", user.unwrap_or_default(), port.map_or(0, NonZeroU16::get)))
    }

    #[test]
    fn a_host_may_have_a_user_and_a_port() {
        for (name, parts) in [
            ("db-1", " db-1 0"),
            ("me@corp@db.test:2222", "me@corp db.test 2222"),
            ("2001:db8::1", " 2001:db8::1 0"),
            ("[2001:db8::1]", " 2001:db8::1 0"),
            ("me@[2001:db8::1]:22", "me 2001:db8::1 22"),
        ] {
            assert_eq!(read(name).as_deref(), Ok(parts));
        }
    }

    #[test]
    fn nothing_that_ssh_or_a_shell_would_act_on_is_a_host() {
        for name in
            ["", "-oProxyCommand=id", "a b", "$(id)", "-l@host", "host:0", "host:ssh", "@host"]
        {
            assert!(read(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_host_that_is_named_twice_has_one_placement() {
        let zones = |lines: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, lines).unwrap();
            let hosts_file = Some(file.path().into());
            let options = SshOptions { hosts: vec!["a".into()], hosts_file, ..Default::default() };
            Target::all(&options)
                .map(|all| Vec::from_iter(all.into_iter().map(|one| one.placement.zone)))
        };
        assert_eq!(zones("b\nme@a zone=1\na\n"), Ok(vec![Some("1".into()), None]));
        assert!(zones("a zone=1\na zone=2\n").unwrap_err().cause.contains("different zones"));
    }

    #[test]
    fn brackets_are_only_for_ipv6() {
        for name in ["[web]", "me@[web]:22", "[192.0.2.7]:22", "[::1", "::1]", "[[::1]]", "web]"] {
            assert_eq!(read(name), Err("brackets are only for an IPv6 address"), "{name}");
        }
    }
}
