//! The choice of driver, its packages on each system, and what repair reports.
#![allow(clippy::unwrap_used)]

use std::fmt::Write;

use nodegraft_model::nvidia::inventory::{Fault, Gpu, Inventory, Plugin};
use nodegraft_model::nvidia::{
    self, Card, Kernel, ModuleFile, Modules, Nvidia, NvidiaFacts, RepositoryFile, Setup, Signing,
    Switches,
};
use nodegraft_model::os::{Arch, Os};
use nodegraft_model::{Problem, Result};

const K80: u16 = 0x102d;
const M60: u16 = 0x13f2;
const P4: u16 = 0x1bb3;
const V100: u16 = 0x1db5;
const T4: u16 = 0x1eb8;
const H100: u16 = 0x2330;
const L4: u16 = 0x27b8;
const B200: u16 = 0x2901;
const B300: u16 = 0x3182;
const INSTALL: Nvidia = Nvidia { install: true, device_plugin: true, kernel_modules: None };
const VERSION: &str = "580.95.05";

/// ID, VERSION_ID, a kernel's release and its metapackage.
type System = (&'static str, &'static str, &'static str, &'static str);
const DEBIAN_12: System = ("debian", "12", "6.1.0-40-amd64", "amd64");
const DEBIAN_13: System = ("debian", "13", "6.12.48+deb13-cloud-amd64", "cloud-amd64");
const FOCAL: System = ("ubuntu", "20.04", "5.4.0-216-generic", "generic");
const NOBLE: System = ("ubuntu", "24.04", "6.8.0-85-generic", "virtual");
const RHEL_9: System = ("rhel", "9.6", "5.14.0-570.12.1.el9_6.x86_64", "");

/// Debian's archive in both of apt's forms, among entries that only look like it.
const APT_SOURCES: &str = "\
Types: deb
URIs: mirror+file:///etc/apt/mirrors/debian.list
Suites: trixie trixie-updates
Components: main non-free-firmware
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg

Types: deb
URIs: http://mirror.test/security
Suites: trixie-security
Components: main

deb [ arch=amd64 ] http://mirror.test/debian trixie main # a comment
deb-src http://mirror.test/debian trixie main
deb [signed-by=/etc/apt/keyrings/vendor.asc] http://vendor.test/debian trixie main
deb http://user:secret@private.test/debian trixie main
deb cdrom:[Debian]/ trixie main";

fn with(devices: &[u16]) -> NvidiaFacts {
    let card = |(bus, &device)| Card {
        address: format!("0000:{bus:02x}:00.0"),
        device,
        subsystem_device: 0,
        driver: None,
    };
    NvidiaFacts { cards: devices.iter().enumerate().map(card).collect(), ..NvidiaFacts::default() }
}

fn installed(devices: &[u16]) -> NvidiaFacts {
    let version = Some(VERSION.to_owned());
    NvidiaFacts {
        library: version.clone(),
        loaded: version,
        toolkit: true,
        ours: true,
        has_dkms_package: true,
        ..with(devices)
    }
}

fn setup_on(
    (id, version, kernel, series): System,
    arch: Arch,
    found: &NvidiaFacts,
) -> Result<Setup> {
    let found = NvidiaFacts { kernel_series: vec![series.into()], ..found.clone() };
    nvidia::setup(&Os::identify(id, version, id).unwrap(), arch, kernel, &found, INSTALL)
}

fn setup(system: System, found: &NvidiaFacts) -> Result<Setup> {
    setup_on(system, Arch::Amd64, found)
}

fn files(setup: &Setup) -> String {
    let text = |source: &RepositoryFile| match source {
        RepositoryFile::File { path, text } => {
            format!("{path}\n{}", text.split_once('\n').unwrap().1)
        }
        RepositoryFile::Key { path, url } => format!("{path}\nfrom {url}\n"),
    };
    setup
        .sources
        .iter()
        .map(text)
        .collect::<String>()
        .replace('\n', "\n    ")
        .replace("\n    /", "\n/")
}

#[test]
fn nvidia_cards_decide_the_branch_and_the_modules() {
    for (system, devices, branch, modules) in [
        (NOBLE, &[M60][..], 580, Modules::Proprietary),
        (NOBLE, &[V100], 580, Modules::Proprietary),
        (NOBLE, &[L4, P4], 580, Modules::Proprietary),
        (NOBLE, &[T4], 580, Modules::Open),
        (NOBLE, &[H100, B200, B300], 580, Modules::Open),
        (FOCAL, &[H100], 570, Modules::Open),
        (DEBIAN_13, &[B200], 595, Modules::Open),
        (DEBIAN_13, &[P4], 550, Modules::Proprietary),
    ] {
        let choice = setup(system, &with(devices)).unwrap().choice.unwrap();
        assert_eq!((choice.branch, choice.modules), (branch, modules), "{system:?} {devices:x?}");
    }
}

#[test]
fn nvidia_refusals_say_what_to_do() {
    let secure = NvidiaFacts { signing: Signing::VendorKey, ..with(&[L4]) };
    let os = Os::identify("debian", "12", "").unwrap();
    let without_install =
        |found| nvidia::setup(&os, Arch::Amd64, "", &found, Nvidia { install: false, ..INSTALL });
    let refusals = [
        setup(NOBLE, &with(&[])),
        setup(NOBLE, &with(&[L4, K80])),
        setup(NOBLE, &with(&[P4, B200])),
        setup(NOBLE, &with(&[0x3040])),
        setup(FOCAL, &with(&[B200])),
        setup(DEBIAN_13, &NvidiaFacts { switches: Some(Switches::Pci), ..with(&[V100]) }),
        setup(DEBIAN_12, &secure),
        setup(NOBLE, &NvidiaFacts { loaded: Some(VERSION.into()), ..with(&[L4]) }),
        without_install(with(&[L4])),
        without_install(NvidiaFacts { toolkit: false, ..installed(&[L4]) }),
    ];
    insta::assert_snapshot!(refusals.map(|result| result.unwrap_err().to_string()).join("\n"));
}

#[test]
fn nvidia_under_secure_boot_takes_only_modules_that_will_load() {
    let alternatives = |system, arch, signing| {
        let setup = setup_on(system, arch, &NvidiaFacts { signing, ..with(&[L4]) }).ok()?;
        Some(
            setup
                .driver?
                .alternatives
                .iter()
                .map(|alternative| alternative.packages[0].clone())
                .collect::<Vec<_>>(),
        )
    };
    let signed = "linux-modules-nvidia-580-server-open-6.8.0-85-generic";
    assert_eq!(alternatives(NOBLE, Arch::Amd64, Signing::VendorKey).unwrap(), [signed]);
    assert_eq!(alternatives(NOBLE, Arch::Amd64, Signing::OwnKey).unwrap().len(), 2);
    assert_eq!(alternatives(NOBLE, Arch::Arm64, Signing::VendorKey), None);
    assert_eq!(alternatives(RHEL_9, Arch::Amd64, Signing::VendorKey), None);
    assert_eq!(
        alternatives(RHEL_9, Arch::Amd64, Signing::OwnKey).unwrap(),
        ["kmod-nvidia-open-dkms"]
    );
}

#[test]
fn nvidia_packages_on_every_system() {
    let hgx = |device, switches| NvidiaFacts { switches: Some(switches), ..with(&[device]) };
    let apt_sources = APT_SOURCES.lines().map(String::from).collect();
    let cases = [
        (FOCAL, Arch::Amd64, with(&[P4])),
        (("ubuntu", "22.04", "6.8.0-85-generic", "generic-hwe-22.04"), Arch::Arm64, with(&[L4])),
        (NOBLE, Arch::Amd64, hgx(H100, Switches::Pci)),
        (NOBLE, Arch::Amd64, hgx(B200, Switches::InfiniBand)),
        (("ubuntu", "26.04", "7.0.0-1005-aws", "aws"), Arch::Amd64, with(&[L4])),
        (DEBIAN_12, Arch::Amd64, hgx(B200, Switches::InfiniBand)),
        (("debian", "13", "6.12.48+deb13-arm64", "arm64"), Arch::Arm64, with(&[L4])),
        (DEBIAN_13, Arch::Amd64, NvidiaFacts { apt_sources, ..with(&[P4]) }),
        (("rocky", "8.10", "4.18.0-553.el8_10.x86_64", ""), Arch::Amd64, with(&[V100])),
        (RHEL_9, Arch::Amd64, hgx(V100, Switches::Pci)),
        (("almalinux", "10.0", "6.12.0-55.el10_0.aarch64+64k", ""), Arch::Arm64, with(&[H100])),
        (("amzn", "2023", "6.1.155-176.282.amzn2023.x86_64", ""), Arch::Amd64, with(&[T4])),
        (("amzn", "2023", "6.12.53-69.119.amzn2023.aarch64", ""), Arch::Arm64, with(&[T4])),
    ];
    let mut page = String::new();
    for (system, arch, found) in cases {
        let setup = setup_on(system, arch, &found).unwrap();
        let (id, version, ..) = system;
        writeln!(page, "== {id} {version} {arch}: {}", setup.choice.unwrap()).unwrap();
        for alternative in &setup.driver.as_ref().unwrap().alternatives {
            writeln!(
                page,
                "alternative: {} {:?}",
                alternative.packages.join(" "),
                alternative.metapackages
            )
            .unwrap();
        }
        let own = |source: &RepositoryFile| {
            !format!("{source:?}").contains("toolkit") || [DEBIAN_12, RHEL_9].contains(&system)
        };
        let sources = setup.sources.into_iter().filter(own).collect();
        writeln!(page, "{}\n", files(&Setup { sources, ..Setup::default() }).trim_end()).unwrap();
    }
    insta::assert_snapshot!(page.replace("\n    \n", "\n"));
}

#[test]
fn nvidia_is_held_at_the_version_that_is_installed() {
    let held = |system| files(&setup(system, &installed(&[L4])).unwrap());
    assert!(held(NOBLE).contains("Pin: version 580.95.05-*\n"));
    assert!(held(RHEL_9).contains("includepkgs=*-580.95.05,"));
}

#[test]
fn nvidia_driver_of_somebody_else_is_kept_whatever_the_cards() {
    let found = NvidiaFacts {
        ours: false,
        toolkit: false,
        signing: Signing::VendorKey,
        ..installed(&[K80])
    };
    let setup = setup(DEBIAN_12, &found).unwrap();
    assert_eq!((&setup.driver, setup.toolkit.is_some()), (&None, true));
    assert!(!files(&setup).contains("Pin"));
}

#[test]
fn nvidia_repositories_that_apt_knows_are_not_added_again() {
    let lists = |system, device, lines: &[&str]| {
        let apt_sources = lines.iter().map(|&line| line.into()).collect();
        files(&setup(system, &NvidiaFacts { apt_sources, ..with(&[device]) }).unwrap())
    };
    let known = [
        "deb https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/ /",
        "deb https://nvidia.github.io/libnvidia-container/stable/deb/amd64 /",
    ];
    assert!(!lists(DEBIAN_12, L4, &known).contains(".list"));
    let whole = ["deb http://mirror.test/debian trixie main contrib non-free"];
    assert!(!lists(DEBIAN_13, P4, &whole).contains("mirror.test"));
}

#[test]
fn nvidia_packages_never_include_a_kernel() {
    for name in [
        "linux-image-6.8.0-1008-nvidia",
        "linux-modules-6.8.0-1008-nvidia-64k",
        "linux-headers-nvidia-6.11",
        "linux-nvidia-hwe-22.04",
        "libnvme1",
    ] {
        assert!(!nvidia::is_nvidias(name) && !nvidia::follows_kernel(name), "{name}");
    }
    for name in ["linux-modules-nvidia-580-server-6.8.0-1008-nvidia", "kmod-nvidia-580.95.05-5.14"]
    {
        assert!(nvidia::is_nvidias(name) && nvidia::follows_kernel(name), "{name}");
    }
}

fn inventory(models: &[(&str, u64)]) -> Inventory {
    let gpu = |(bus, &(model, memory_mib)): (usize, &(&str, u64))| Gpu {
        nvlinks: Vec::new(),
        uuid: format!("GPU-{bus}"),
        address: format!("0000:{bus:02x}:00.0"),
        model: model.into(),
        memory_mib,
        fault: None,
    };
    let gpus = models.iter().enumerate().map(gpu).collect();
    Inventory {
        driver: Some(VERSION.into()),
        plugin: Plugin::Serving,
        gpus,
        ..Inventory::default()
    }
}

#[test]
fn nvidia_labels_are_valid_values() {
    let values = |models| nvidia::labels(&inventory(models)).into_iter().map(|(_, value)| value);
    let a100 = ("NVIDIA A100-SXM4 (80 GB)", 81920);
    let alike = [a100, a100];
    let mixed = [a100, ("Tesla T4", 15360)];
    assert!(values(&alike).eq(["NVIDIA-A100-SXM4-80-GB", "2", "81920", VERSION]));
    assert!(values(&mixed).eq(["mixed", "2", "15360", VERSION]));
    assert_eq!(values(&[]).count(), 0);
}

#[test]
fn nvidia_findings_come_before_the_harm() {
    let next = |version: &str, signed| {
        let module =
            (!version.is_empty()).then(|| ModuleFile { version: Some(version.into()), signed });
        Some(Kernel { release: "6.1.0-41-amd64".into(), module })
    };
    let listed = |change: fn(&mut Inventory)| {
        let mut all = inventory(&[("L4", 1), ("L4", 1)]);
        change(&mut all);
        Some(all)
    };
    let good = NvidiaFacts {
        next_kernel: next(VERSION, false),
        inventory: listed(|_| {}),
        ..installed(&[L4, L4])
    };
    assert_eq!(nvidia::findings(&good), nvidia::GpuFindings::default());
    let mut nouveau = NvidiaFacts { loaded: None, ..good.clone() };
    nouveau.cards[1].driver = Some("nouveau".into());
    let cases = [
        nouveau,
        NvidiaFacts { library: Some("580.105.08".into()), next_kernel: None, ..good.clone() },
        NvidiaFacts { next_kernel: next("", false), ..good.clone() },
        NvidiaFacts { next_kernel: next("580.105.08", false), ..good.clone() },
        NvidiaFacts { signing: Signing::OwnKey, ..good.clone() },
        NvidiaFacts { switches: Some(Switches::Pci), ..good.clone() },
        NvidiaFacts {
            inventory: listed(|all| all.error = Some("NVML does not start".into())),
            ..good.clone()
        },
        NvidiaFacts {
            inventory: listed(|all| all.gpus[1].fault = Some(Fault::Xid(48))),
            ..good.clone()
        },
        NvidiaFacts { inventory: listed(|all| drop(all.gpus.pop())), ..good.clone() },
        NvidiaFacts {
            inventory: listed(|all| all.plugin = Plugin::Yielded("nvidia-gpu.sock".into())),
            ..good
        },
    ];
    let reports = cases.map(|found| {
        let all = nvidia::findings(&found);
        let kinds = [
            ("reboot", Vec::from_iter(all.reboot)),
            ("outage", Vec::from_iter(all.outage)),
            ("fault", all.faults),
            ("next boot", Vec::from_iter(all.next_boot)),
            ("warning", all.warnings),
        ];
        let lines = |(kind, problems): (&str, Vec<Problem>)| {
            problems.iter().map(|problem| format!("{kind}: {problem}\n")).collect::<String>()
        };
        kinds.map(lines).concat()
    });
    insta::assert_snapshot!(reports.join("\n"));
}

#[test]
fn no_gpu_is_usable_without_fabric_manager() {
    let with = inventory(&[("H100", 1)]);
    let without = Inventory { lacks_fabric_manager: true, ..with.clone() };
    assert!(with.is_usable(&with.gpus[0]) && !without.is_usable(&with.gpus[0]));

    let outage = |fabric_manager_runs| {
        let switches = Some(Switches::Pci);
        let inventory = Some(with.clone());
        nvidia::findings(&NvidiaFacts {
            switches,
            fabric_manager_runs,
            inventory,
            ..installed(&[H100])
        })
        .outage
    };
    assert!(outage(false).is_some());
    assert_eq!(outage(true), None, "it runs from a directory that is not on the PATH");
}

#[test]
fn a_vgpu_gets_no_driver_and_keeps_one_that_is_there() {
    let mut slice = with(&[L4]);
    slice.cards[0].subsystem_device = 0x1733;
    assert!(setup(NOBLE, &slice).unwrap_err().cause.contains("GRID"));
    let by_hand = NvidiaFacts { ours: false, cards: slice.cards, ..installed(&[]) };
    assert_eq!(setup(NOBLE, &by_hand).unwrap().driver, None);
}

#[test]
fn the_kind_of_module_can_be_chosen_where_the_cards_allow_both() {
    let chosen = |found: &NvidiaFacts, kernel_modules| {
        let os = Os::identify("ubuntu", "24.04", "").unwrap();
        let wanted = Nvidia { kernel_modules, ..INSTALL };
        let setup = nvidia::setup(&os, Arch::Amd64, NOBLE.2, found, wanted).ok()?;
        Some(setup.choice.unwrap().modules)
    };
    let [open, proprietary] = [Some(Modules::Open), Some(Modules::Proprietary)];
    assert_eq!(chosen(&with(&[T4]), proprietary), proprietary);
    assert_eq!(chosen(&with(&[B200]), proprietary), None);
    assert_eq!(chosen(&with(&[V100]), open), None);

    let on = |name: &str| NvidiaFacts { product_name: name.into(), ..with(&[T4]) };
    assert_eq!(chosen(&on("g4dn.xlarge"), None), proprietary);
    assert_eq!(chosen(&on("g4dn.xlarge"), open), open);
    assert_eq!(chosen(&NvidiaFacts { loaded_is_open: true, ..on("g5.xlarge") }, None), open);
    assert_eq!(chosen(&on("g6.xlarge"), None), open);
}

#[test]
fn ubuntu_builds_the_module_for_each_kernel_or_else_holds_the_kernel() {
    let first = |found: &NvidiaFacts| {
        setup(NOBLE, found).unwrap().driver.unwrap().alternatives[0].packages[0].clone()
    };
    assert_eq!(first(&with(&[L4])), "nvidia-dkms-580-server-open");
    let secure_boot = NvidiaFacts { signing: Signing::VendorKey, ..with(&[L4]) };
    assert!(first(&secure_boot).starts_with("linux-modules-nvidia-"));

    let is_held = |found| files(&setup(NOBLE, &found).unwrap()).contains("linux-image-virtual");
    assert!(is_held(NvidiaFacts { has_dkms_package: false, ..installed(&[L4]) }));
    assert!(!is_held(installed(&[L4])));
    assert!(!is_held(NvidiaFacts { has_dkms_package: false, ours: false, ..installed(&[L4]) }));
}
