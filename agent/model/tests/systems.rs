//! The first plan on each supported system.
#![allow(clippy::unwrap_used)]

mod support;

use std::fmt::Write;

use nodegraft_model::components::Inputs;
use nodegraft_model::facts::{Cgroup, Firewall};
use nodegraft_model::os::{Arch, Distro, Os};
use nodegraft_model::runtime::{self, Offers, Source};
use nodegraft_model::{Minor, Version};
use support::World;

const RPM_RELEASES: [&str; 3] = ["8.10", "9.6", "10.0"];

/// ID and VERSION_ID, with the containerd that the distribution offers.
fn systems() -> Vec<(&'static str, &'static str, Option<Version>)> {
    let mut systems = vec![
        ("debian", "12", Some(Version(1, 6, 20))),
        ("debian", "13", Some(Version(1, 7, 24))),
        ("ubuntu", "20.04", Some(Version(1, 7, 24))),
        ("ubuntu", "22.04", Some(Version(2, 2, 1))),
        ("ubuntu", "24.04", Some(Version(2, 2, 1))),
        ("ubuntu", "26.04", Some(Version(2, 2, 1))),
        ("amzn", "2023", Some(Version(2, 1, 5))),
    ];
    for id in ["rhel", "rocky", "almalinux"] {
        systems.extend(RPM_RELEASES.map(|release| (id, release, None)));
    }
    systems.extend(["8", "9", "10"].map(|release| ("centos", release, None)));
    systems
}

/// A machine as its installer leaves it.
fn stock(id: &str, version: &str, offer: Option<Version>, arch: Arch, extra: &str) -> Inputs {
    let mut facts = support::facts(Os::identify(id, version, id).unwrap(), arch);
    facts.missing_modules = vec!["overlay".into(), "br_netfilter".into()];
    facts.apparmor = matches!(facts.os.distro, Distro::Ubuntu | Distro::Debian);
    facts.resolver_stub = facts.os.distro == Distro::Ubuntu;
    if facts.os.is_enterprise_linux() {
        facts.kernel = format!("6.12.0-1.el{}", facts.os.release);
        facts.firewall = Some(Firewall::Firewalld);
        facts.swap.active = vec!["/dev/dm-1".into()];
        facts.swap.in_fstab = true;
    }
    if facts.os.release == 8 || version == "20.04" {
        facts.cgroup = Cgroup::V1;
    }
    let offers = Offers { distro: offer, docker_key: Some("KEY".into()), bundled: None };
    support::inputs_at(Minor(1, 34), facts, support::config(extra), &offers)
}

fn lines(inputs: &Inputs) -> Vec<String> {
    let line = |change: &nodegraft_model::plan::Change| {
        let spec = &change.resource.as_ref().unwrap().spec;
        let mut line = change.to_string();
        if let Some(download) = spec.download() {
            write!(line, " from {}", download.url).unwrap();
        }
        if let nodegraft_model::resource::Spec::File { path, text, .. } = spec
            && path.contains("nodegraft-docker")
        {
            write!(line, " {:?}", text.expose().lines().skip(1).collect::<Vec<_>>()).unwrap();
        }
        line
    };
    World::default().plan(inputs).iter().map(line).collect()
}

fn base() -> Inputs {
    stock("debian", "12", Some(Version(1, 6, 20)), Arch::Amd64, "")
}

/// How each system's plan differs from Debian 12's, with systems that agree listed together.
fn differences(arch: Arch, extra: &str) -> String {
    let base = lines(&base());
    let mut groups = Vec::<(String, Vec<String>)>::new();
    for (id, version, offer) in systems() {
        let inputs = stock(id, version, offer, arch, extra);
        let source = inputs.config.as_ref().unwrap().containerd.source;
        let difference = match runtime::check_source(source, &inputs.facts.os) {
            Err(problem) => format!("  refused: {}\n", problem.what),
            Ok(()) => {
                let own = lines(&inputs);
                let gone = base
                    .iter()
                    .filter(|line| !own.contains(line))
                    .map(|line| format!("  - {line}\n"));
                gone.chain(
                    own.iter()
                        .filter(|line| !base.contains(line))
                        .map(|line| format!("  + {line}\n")),
                )
                .collect()
            }
        };
        match groups.iter_mut().find(|(known, _)| *known == difference) {
            Some((_, names)) => names.push(format!("{id} {version}")),
            None => groups.push((difference, vec![format!("{id} {version}")])),
        }
    }
    groups
        .into_iter()
        .map(|(difference, names)| format!("{}\n{difference}", names.join(", ")))
        .collect()
}

#[test]
fn debian_12_in_full() {
    let inputs = base();
    let order =
        World::default().plan(&inputs).into_iter().zip(lines(&inputs)).map(|(change, line)| {
            change.after.iter().fold(line, |line, earlier| format!("{line}\n    after {earlier}"))
        });
    insta::assert_snapshot!(order.collect::<Vec<_>>().join("\n"));
}

#[test]
fn every_system_on_amd64() {
    insta::assert_snapshot!(differences(Arch::Amd64, ""));
}

#[test]
fn every_system_on_arm64() {
    insta::assert_snapshot!(differences(Arch::Arm64, ""));
}

#[test]
fn every_system_with_dockers_containerd() {
    insta::assert_snapshot!(differences(Arch::Amd64, "  containerd: {source: docker}\n"));
}

#[test]
fn a_second_plan_is_empty_on_every_system() {
    for (id, version, offer) in systems() {
        for source in [Source::Upstream, Source::Distro, Source::Docker] {
            let extra =
                format!("  containerd: {{source: {}}}\n  node: {{zone: a}}\n", source.name());
            let inputs = stock(id, version, offer, Arch::Arm64, &extra);
            let mut world = World::default();
            assert!(!world.converge(&inputs).is_empty());
            assert_eq!(world.plan(&inputs), [], "{id} {version} {source:?}");
        }
    }
}
