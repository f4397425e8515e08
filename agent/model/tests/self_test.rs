//! What the self-test makes of what it sees.
#![allow(clippy::unwrap_used)]

mod support;

use jiff::{SignedDuration, Timestamp};
use nodegraft_model::Digest;
use nodegraft_model::cluster::KubeadmSettings;
use nodegraft_model::health::Verdict::{Fail, Pass, Skip, Warn};
use nodegraft_model::health::{Outcome, Verdict};
use nodegraft_model::runtime::SandboxSettings;
use nodegraft_model::self_test::CallFailure::{DnsError, Refused, Silence};
use nodegraft_model::self_test::Destination::{ApiServer, ClusterDns, NameServer, Outside};
use nodegraft_model::self_test::{
    self, Addons, CallFailure, Destination, KubeProxy, Part, PodCall, PodPath, Run, Schedule,
    ServiceCall, Trace,
};
use support::{debian, inputs};

fn path() -> PodPath {
    PodPath { pod_cidr: "10.1.0.0/24".parse().unwrap(), masquerades: true, is_restricted: false }
}

fn sent(to: &str, is_masqueraded: bool, is_answered: bool) -> Option<Trace> {
    Some(Trace::Sent { to: to.parse().unwrap(), is_masqueraded, is_answered })
}

fn failed_call(destination: Destination, failure: CallFailure, trace: Option<Trace>) -> PodCall {
    PodCall { destination, address: "192.0.2.1:443".parse().unwrap(), result: Err(failure), trace }
}

#[test]
fn a_call_fails_the_test_only_where_the_machine_is_proved_to_be_at_fault() {
    let unrecorded = Some(Trace::Unrecorded);
    for (destination, failure, trace, expected) in [
        (Outside, Silence, unrecorded, Fail),
        (Outside, Refused, unrecorded, Fail),
        (Outside, Silence, sent("192.0.2.1", false, false), Fail),
        (Outside, Silence, sent("192.0.2.1", true, true), Fail),
        (Outside, Silence, sent("192.0.2.1", true, false), Warn),
        (Outside, Silence, None, Warn),
        (ApiServer, Silence, unrecorded, Fail),
        (ApiServer, Refused, unrecorded, Warn),
        (ApiServer, Silence, sent("10.0.0.4", false, false), Warn),
        (ClusterDns, Silence, sent("10.1.0.7", false, false), Fail),
        (ClusterDns, Silence, sent("10.1.9.7", false, false), Warn),
        (NameServer, Refused, unrecorded, Fail),
        (NameServer, DnsError("Query Refused".into()), sent("192.0.2.1", true, true), Warn),
    ] {
        let call = failed_call(destination, failure, trace);
        assert_eq!(call.judge(&path()).verdict(), expected, "{call:?}");
        assert_eq!(call.judge(&PodPath { is_restricted: true, ..path() }).verdict(), Warn);
        assert_eq!(PodCall { result: Ok(()), ..call }.judge(&path()).verdict(), Pass);
    }
}

#[test]
fn without_snat_the_way_back_is_the_routers_business() {
    let call = failed_call(Outside, Silence, sent("192.0.2.1", false, false));
    let Outcome::Warn(problem) = call.judge(&PodPath { masquerades: false, ..path() }) else {
        panic!("it is no warning");
    };
    assert!(problem.fix.contains("10.1.0.0/24"), "{problem}");
}

#[test]
fn a_missing_addon_is_a_warning_with_the_command_that_adds_it() {
    let mut cluster = inputs(debian(), "").cluster.unwrap();
    let address = "172.20.0.10:53".parse().unwrap();
    let no_proxy = ServiceCall::Failed(Silence, Some(KubeProxy::Absent));
    let fixes = |addons: Addons| {
        let outcomes = [
            addons.judge_services(address, &no_proxy),
            addons.judge_dns(address, &ServiceCall::NoSuchService),
        ];
        outcomes.map(|outcome| match outcome {
            Outcome::Warn(problem) => problem.fix,
            other => panic!("{other:?}"),
        })
    };
    let [proxy, dns] = fixes(Addons(&cluster));
    assert!(proxy.contains(&format!("--cluster-name {} --addon-name kube-proxy", cluster.name)));
    assert!(dns.contains("aws eks create-addon") && dns.contains("--addon-name coredns"));
    cluster.kubeadm = Some(KubeadmSettings::default());
    assert!(fixes(Addons(&cluster))[1].contains("kubeadm init phase addon coredns"));
}

#[test]
fn of_the_services_only_a_failing_kube_proxy_is_a_fault() {
    let cluster = inputs(debian(), "").cluster.unwrap();
    let address = "172.20.0.1:443".parse().unwrap();
    let silent = |kube_proxy| ServiceCall::Failed(Silence, kube_proxy);
    let expected: [(_, [Verdict; 2]); 6] = [
        (ServiceCall::Answered, [Pass, Pass]),
        (ServiceCall::TooEarly(None), [Skip, Skip]),
        (silent(None), [Warn, Warn]),
        (silent(Some(KubeProxy::Running)), [Warn, Warn]),
        (silent(Some(KubeProxy::CannotPull(String::new()))), [Warn, Skip]),
        (silent(Some(KubeProxy::Failing(String::new()))), [Fail, Skip]),
    ];
    for (call, verdicts) in expected {
        let addons = Addons(&cluster);
        let outcomes = [addons.judge_services(address, &call), addons.judge_dns(address, &call)];
        assert_eq!(outcomes.map(|outcome| outcome.verdict()), verdicts, "{call:?}");
    }
}

#[test]
fn name_servers_on_loopback_are_a_fault_unless_one_of_the_first_three_is_not() {
    for (servers, is_usable) in [
        ("", true),
        ("127.0.0.1", false),
        ("::1 127.0.1.1 0.0.0.0 192.0.2.53", false),
        ("127.0.0.1 192.0.2.53", true),
    ] {
        let listed = Vec::from_iter(servers.split_whitespace().map(|each| each.parse().unwrap()));
        assert_eq!(self_test::check_name_servers("", &listed).is_ok(), is_usable, "{servers}");
    }
}

#[test]
fn a_part_is_repeated_soon_after_a_failure_or_a_change_and_otherwise_seldom() {
    let at = Timestamp::UNIX_EPOCH;
    let is_due = |is_settled, circumstances: &str, seconds| {
        let run = Run { at, circumstances: Digest::of("same"), is_settled };
        let now = at + SignedDuration::from_secs(seconds);
        Schedule { runs: [(Part::Pod, run)].into() }.is_due(
            Part::Pod,
            &Digest::of(circumstances),
            now,
        )
    };
    assert!(Schedule::default().is_due(Part::Pod, &Digest::of(""), at));
    assert!(!is_due(true, "same", 599) && is_due(true, "same", 600) && is_due(true, "same", -600));
    assert!(!is_due(true, "other", 4) && is_due(true, "other", 5));
    assert!(!is_due(false, "same", 4) && is_due(false, "same", 5));
}

#[test]
fn the_container_is_started_as_cri_would_in_either_version_of_the_settings() {
    let handler = "runtime_type = 'io.containerd.runc.v2', options = {BinaryName = '/bin/crun', SystemdCgroup = true}";
    let runtime = format!(
        "restrict_oom_score_adj = true\ncontainerd.default_runtime_name = 'crun'\ncontainerd.runtimes.crun = {{{handler}}}\n"
    );
    let version_2 = format!(
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'p'\ncontainerd.snapshotter = 'zfs'\n{runtime}"
    );
    let version_3 = format!(
        "version = 3\n[plugins.'io.containerd.cri.v1.images']\npinned_images.sandbox = 'p'\nsnapshotter = 'zfs'\n\
         [plugins.'io.containerd.cri.v1.runtime']\n{runtime}"
    );
    let settings = SandboxSettings::parse(&version_2);
    assert_eq!(settings, SandboxSettings::parse(&version_3));
    assert_eq!(settings.snapshotter, "zfs");
    assert_eq!(settings.runc.binary, "/bin/crun");
    assert_eq!(settings.pause_image.as_deref(), Some("p"));

    let spec = |settings| self_test::container_spec(settings, &[], &[]);
    assert!(spec(&settings)["process"]["oomScoreAdj"].is_null());
    assert_eq!(spec(&settings)["linux"]["cgroupsPath"], "system.slice:nodegraft:self-test");
    let defaults = SandboxSettings::parse("");
    assert_eq!(spec(&defaults)["process"]["oomScoreAdj"], -998);
}
