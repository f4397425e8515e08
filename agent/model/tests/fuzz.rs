//! Mutated input for each parser. A failure prints its input. Keep that as a test of its own.
#![allow(clippy::unwrap_used)]

mod support;

use std::os::unix::ffi::OsStrExt;

use nodegraft_model::components::desire;
use nodegraft_model::config::{self, Overrides};
use nodegraft_model::ledger::StoredLedger;
use nodegraft_model::runtime::Offers;
use nodegraft_model::{Digest, Minor, bundle, elf, fstab, mounts, removal};
use support::{SSM, World, debian, inputs, inputs_at};
use test_support::formats::{documents, fixture};
use test_support::property::{check, fuzz, text};

fn texts(name: &str) -> Vec<String> {
    documents(name).iter().map(ToString::to_string).collect()
}

#[test]
fn fuzz_node_configurations() {
    let part = format!("--b\nContent-Type: application/node.eks.aws\n\n{SSM}\n");
    let multipart = format!("Content-Type: multipart/mixed; boundary=b\n\n{part}{part}--b--\n");
    let aliases =
        format!("{SSM}  node: {{labels: &a {{a: b}}}}\n  kubelet: {{config: {{<<: *a}}}}");
    let mut samples = ["1/node.yaml", "1/node-ssm.yaml", "1/node-token.yaml"].map(fixture).to_vec();
    let pool = include_str!("../../../examples/pool.yaml").to_owned();
    let registries = format!(
        "{SSM}  containerd: {{registries: {{'a.io:5': {{mirrors: [b.io/v2/c], fallback: false, caFile: /d}}}}}}"
    );
    samples.extend([multipart, aliases, pool, registries].map(String::into_bytes));
    let with_flag = Overrides { labels: vec!["added=1".into()], ..Overrides::default() };
    fuzz(3000, &samples, |bytes| {
        let reading = config::read(bytes, &with_flag);
        assert_eq!(reading.config.is_some(), reading.errors.is_empty());
        let Some(config) = reading.config else { return false };
        let saved = config::read(config.text.expose().as_bytes(), &Overrides::default());
        assert_eq!(saved.config.as_ref(), Some(&config), "{:?}", saved.errors);
        let _ = desire(&inputs_at(Minor(1, 34), debian(), config, &Offers::default()));
        true
    });
}

#[test]
fn fuzz_hub_configurations() {
    fuzz(3000, &[fixture("1/hub.yaml")], |bytes| config::read_hub(bytes).is_ok());
}

#[test]
fn fuzz_ledgers() {
    let inputs = inputs(debian(), "");
    let samples = [texts("1/ledger.json"), texts("2/ledger-entries.json")].concat();
    fuzz(1000, &samples, |bytes| {
        let Ok(stored) = serde_json::from_slice::<StoredLedger>(bytes) else { return false };
        let ledger = stored.ledger;
        assert_eq!(serde_json::from_value(serde_json::json!(ledger)).ok().as_ref(), Some(&ledger));
        assert!(
            removal::plan(&ledger, false).iter().all(|step| ledger.entries.contains_key(&step.id))
        );
        !World { ledger, ..World::default() }.plan(&inputs).is_empty()
    });
}

#[test]
fn fuzz_bundle_indexes_and_checksums() {
    fuzz(2000, &texts("1/bundle.json"), |bytes| bundle::Index::parse(bytes).is_ok());
    let list = format!("{}  a\n{} *./b\n", Digest::of("a"), Digest::of("b"));
    fuzz(2000, &[list], |bytes| {
        Digest::from_checksums(&String::from_utf8_lossy(bytes), "b").is_some()
    });
}

#[test]
fn fuzz_elf_headers() {
    let mut binary = b"\x7fELF\x02\x01\x01".to_vec();
    binary.resize(256, 0);
    // A static x86-64 binary with one segment and two sections.
    for (at, value) in
        [(16, 2), (18, 62), (32, 64), (40, 128), (54, 56), (56, 1), (58, 64), (60, 2)]
    {
        binary[at] = value;
    }
    fuzz(5000, &[binary], |bytes| {
        let _ = elf::section(bytes, "name");
        elf::static_architecture(bytes).is_some()
    });
}

#[test]
fn fuzz_mount_tables() {
    check(2000, text(), |name| {
        let point = format!("/{name}");
        let escape = |c: char| match c {
            ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", c as u8),
            _ => c.to_string(),
        };
        let field: String = point.chars().map(escape).collect();
        let points = mounts::points(format!("2 1 8:1 /a {field} rw - ext4 /dev/a rw\n").as_bytes());
        assert_eq!(
            points.iter().map(|path| path.as_os_str().as_bytes()).collect::<Vec<_>>(),
            [point.as_bytes()]
        );
    });
    fuzz(5000, &["2 1 8:1 /a /k/a\\040b\\134 rw - ext4 /dev/a rw\n"], |bytes| {
        !mounts::below(mounts::points(bytes), "/k".as_ref()).is_empty()
    });
}

#[test]
fn fuzz_fstab() {
    fuzz(5000, &["UUID=1 / ext4 defaults 0 1\n/swap.img\tnone\tswap\tsw\t0\t0\n"], |bytes| {
        let disabled = fstab::disable_swap(bytes);
        assert!(!fstab::has_swap(&disabled));
        assert_eq!(fstab::restore_swap(&disabled), bytes);
        fstab::has_swap(bytes)
    });
}
