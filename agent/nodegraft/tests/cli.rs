//! The commands that are safe on any machine: help, usage errors and `config check`.
#![allow(clippy::unwrap_used)]

use std::io::Write;
use std::process::{Command, Stdio};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

/// The exit code, standard output and standard error.
fn run(arguments: &[&str], input: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nodegraft"));
    command
        .args(arguments)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn help_lists_the_public_surface() {
    let pages =
        [&["help"][..], &["help", "init"], &["help", "install"], &["help", "config", "check"]];
    insta::assert_snapshot!(pages.map(|arguments| run(arguments, "").1).join("\n----\n"));
}

#[test]
fn wrong_usage_exits_with_2() {
    for arguments in [&[][..], &["enlist"], &["config", "check", "--nope"]] {
        let (code, out, _) = run(arguments, "");
        assert_eq!((code, out.as_str()), (2, ""), "{arguments:?}");
    }
}

#[test]
fn a_file_in_the_place_of_an_api_server_gets_the_flag_that_it_lacks() {
    let (code, _, errors) = run(&["cloud-init", "node.yaml"], "");
    assert_eq!(code, 2);
    assert!(errors.contains("-c node.yaml"), "{errors}");
}

#[test]
fn a_bundle_takes_no_binary_that_a_node_could_not_run() {
    let line = "bundle 1.34 -o /missing/bundle --manifest /missing/manifest --no-packages --binary Cargo.toml";
    let (code, _, errors) = run(&Vec::from_iter(line.split(' ')), "");
    assert!(code == 1 && errors.contains("not a static Linux binary"), "{errors}");
}

#[test]
fn a_configuration_is_read_from_a_path_a_uri_or_standard_input() {
    let path = format!("{EXAMPLES}/ssm.yaml");
    let text = std::fs::read_to_string(&path).unwrap();
    for (source, input) in [(path.clone(), ""), (format!("file://{path}"), ""), ("-".into(), &text)]
    {
        let expected = (0, "The configuration is valid.\n".into(), String::new());
        assert_eq!(run(&["config", "check", "-c", &source], input), expected);
    }
}

#[test]
fn mistakes_exit_with_1_and_go_to_standard_error() {
    let (code, out, errors) = run(&["config", "check", "-c", "-"], "spec:\n  cluster: {name: a}\n");
    assert_eq!((code, out.as_str()), (1, ""));
    assert!(
        errors.starts_with("error: the configuration from standard input has 2 mistakes\n"),
        "{errors}"
    );
    assert!(errors.contains("line 2: spec.cluster.region: is missing"), "{errors}");
}

#[test]
fn a_missing_certificate_is_a_warning_and_a_broken_one_a_mistake() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("node.pem");
    let paths = format!(
        "      certificatePath: {0}\n      privateKeyPath: {0}\n      nodeName",
        file.display()
    );
    let text = std::fs::read_to_string(format!("{EXAMPLES}/roles-anywhere.yaml"))
        .unwrap()
        .replace("      nodeName", &paths);
    let location = "line 11: spec.hybrid.iamRolesAnywhere.certificatePath";
    let (code, _, errors) = run(&["config", "check", "-c", "-"], &text);
    assert!(code == 0 && errors.starts_with(&format!("warning: {location}")), "{errors}");
    std::fs::write(&file, "not a certificate").unwrap();
    let (code, _, errors) = run(&["config", "check", "-c", "-"], &text);
    assert!(code == 1 && errors.contains(location), "{errors}");
}
