"""`sync-artifacts` copies a release to S3, and a node in private mode lives off that copy."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest
import yaml

from fake_aws.control import Acls, Bucket, Call, StoredObject
from fake_aws.names import EKS_IMAGES_ACCOUNT, ENDPOINT_DOMAIN, service_host
from lab import addresses as at
from lab.assets import releases
from lab.assets.cache import sha256
from lab.host import ARCH, FOREIGN_ARCH, wait_for
from lab.instance import Lab
from lab.machine import USER, Machine, install
from lab.nodeconfig import CONFIG_PATH
from support.assertions import assert_unchanged, booted_machine, diagnosis_of, fix_of
from support.aws_tools import NO_METADATA, NODEADM, copy_binaries, needs
from support.driver import STATE_DIRECTORY, error_of, refusal
from support.upgrade import NEW, NEW_LINE, OLD, OLD_LINE, kubelet_of
from support.workstation import BINARY

HOME = f"/home/{USER}"
S3 = service_host("s3")
CACHE = f"{STATE_DIRECTORY}/cache"
PREFIX = "deps/eks"
LOCATIONS = {
    **{name: f"eks/{name}" for name in (*releases.FILES, *releases.EKS_COMPANIONS)},
    releases.SIGNING_HELPER: f"iam-ra/{releases.SIGNING_HELPER}",
}
CHECKED = {f"{key}{ending}" for key in LOCATIONS.values() for ending in ("", ".sha256")}
INSTALLER = ("ssm-setup-cli", "ssm-setup-cli.sig")
SMALL = f"{HOME}/small.yaml"
"""A manifest whose artifacts are a few bytes each, in both architectures."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def artifacts_of(manifest: Any) -> list[Any]:
    patches = [p for line in manifest["supported_eks_releases"] for p in line["patch_releases"]]
    groups = (*patches, *manifest["iam_roles_anywhere_releases"])
    return [artifact for group in groups for artifact in group["artifacts"]]


@dataclass(frozen=True)
class Mirror:
    bucket: str
    stamp: int
    filename: str
    text: str
    log: str
    objects: dict[str, StoredObject]
    """By what follows the prefix and the stamp."""
    calls: list[Call]

    @property
    def manifest(self) -> Any:
        return yaml.safe_load(self.text)

    @property
    def addresses(self) -> dict[str, str]:
        return {each["name"]: each["uri"] for each in artifacts_of(self.manifest)}


@dataclass(frozen=True)
class Operator:
    """Has no privileges on the workstation, and the administrator's keys unless told otherwise."""

    lab: Lab
    machine: Machine

    @property
    def keys(self) -> dict[str, str]:
        return self.lab.aws.admin_credentials().environment()

    def bucket(
        self, region: str = at.REGION, *, public: bool = True, acls: Acls = "disabled"
    ) -> str:
        name = f"mirror-{secrets.token_hex(4)}"
        self.lab.aws.put_bucket(Bucket(name, region, public, acls))
        return name

    def sync(
        self,
        bucket: str,
        *flags: str,
        version: str = NEW_LINE,
        prefix: str = PREFIX,
        env: Mapping[str, str] | None = None,
    ) -> Mirror:
        began = time.time()
        command = ("sync-artifacts", version, "--s3-bucket", bucket, "--s3-prefix", prefix, *flags)
        result = self.machine.run("nodegraft", *command, user=USER, env=env or self.keys)
        printed = re.search(r"\S*(manifest-\S+-linux-(\d+)\.yaml)", result.stdout)
        assert printed, result.stdout
        stamp = int(printed[2])
        folder = f"{prefix.rstrip('/')}/{printed[2]}/"
        assert int(began) <= stamp <= time.time()
        stored = self.lab.aws.objects(bucket)
        mirror = Mirror(
            bucket=bucket,
            stamp=stamp,
            filename=printed[1],
            text=self.machine.run("cat", printed[0], user=USER).stdout,
            log=result.stderr,
            objects={key.removeprefix(folder): each for key, each in stored.items()},
            calls=self.lab.aws.calls(client=self.machine.source_address, since=began),
        )
        self.machine.run("rm", printed[1], user=USER)
        return mirror

    def refused(self, bucket: str, *flags: str, env: Mapping[str, str] | None = None) -> str:
        """The message of a run that must fail, and leave no file behind."""
        listing = f"find {HOME} /tmp /var/tmp -user {USER} -type f"
        before = self.machine.sh(listing)
        command = ("sync-artifacts", NEW_LINE, "--s3-bucket", bucket, "--s3-prefix", PREFIX, *flags)
        message = refusal(self.machine, *command, user=USER, env=self.keys if env is None else env)
        assert self.machine.sh(listing) == before
        return message


def publish_small_release(lab: Lab) -> str:
    lab.aws.put_bucket(Bucket("origin", public=True))
    manifest = releases.manifest([NEW])
    for artifact in artifacts_of(manifest):
        key = f"{artifact['arch']}/{artifact['name']}"
        lab.aws.put_object("origin", key, key)
        lab.aws.put_object("origin", f"{key}.sha256", f"{digest(key)}  {artifact['name']}\n")
        artifact.pop("gzip_uri", None)
        artifact["uri"] = f"https://origin.{S3}/{key}"
        artifact["checksum_uri"] = f"{artifact['uri']}.sha256"
    return yaml.safe_dump(manifest)


@pytest.fixture(scope="module")
def operator(lab: Lab) -> Iterator[Operator]:
    """SSM's installer is published in the lab's own region, and in no other."""
    ssm = f"amazon-ssm-{at.REGION}"
    lab.aws.put_bucket(Bucket(ssm, public=True))
    for name in INSTALLER:
        lab.aws.put_object(ssm, f"latest/linux_{ARCH}/{name}", name)
    with booted_machine(lab) as machine:
        machine.write(SMALL, publish_small_release(lab))
        yield Operator(lab, machine)
        assert machine.traffic.metadata_packets() == 0


@pytest.fixture(scope="module")
def mirror(operator: Operator) -> Mirror:
    return operator.sync(operator.bucket())


def test_the_bucket_gets_each_artifact_as_it_was_published(lab: Lab, mirror: Mirror) -> None:
    assert mirror.objects.keys() == CHECKED | {f"ssm/{name}" for name in INSTALLER}
    site = lab.assets.sites[at.ASSETS_HOST]
    for artifact in artifacts_of(releases.manifest([NEW])):
        if artifact["arch"] == ARCH:
            published = site / artifact["uri"].removeprefix(f"https://{at.ASSETS_HOST}/")
            assert mirror.objects[LOCATIONS[artifact["name"]]].sha256 == sha256(published)
    for name in INSTALLER:
        assert mirror.objects[f"ssm/{name}"].sha256 == digest(name)
    assert {each.acl for each in mirror.objects.values()} == {""}
    assert (mirror.calls[0].operation, mirror.calls[0].host) == (
        "HeadBucket",
        f"{mirror.bucket}.{S3}",
    )
    assert "cannot read" not in mirror.log


def test_the_manifest_has_nodeadms_layout(operator: Operator, mirror: Mirror) -> None:
    assert mirror.filename == f"manifest-{NEW}-{ARCH}-linux-{mirror.stamp}.yaml"
    base = f"https://{mirror.bucket}.{S3}/{PREFIX}/{mirror.stamp}"
    assert mirror.addresses == {name: f"{base}/{key}" for name, key in LOCATIONS.items()}
    manifest = mirror.manifest
    number = NEW.rpartition(".")[2]
    [line] = manifest["supported_eks_releases"]
    [patch] = line["patch_releases"]
    assert (line["major_minor_version"], line["latest_patch_version"]) == (NEW_LINE, number)
    assert (patch["version"], patch["patch_version"]) == (NEW, number)
    assert patch["release_date"] == releases.RELEASE_DATE
    [helper] = manifest["iam_roles_anywhere_releases"]
    assert helper["version"] == releases.SIGNING_HELPER_VERSION
    [ssm] = manifest["ssm_releases"]
    assert [each["uri"] for each in ssm["artifacts"]] == [f"{base}/ssm/{n}" for n in INSTALLER]
    assert manifest["region_config"].keys() == {at.REGION}
    region = manifest["region_config"][at.REGION]
    assert region["ecr_account_id"] == EKS_IMAGES_ACCOUNT
    assert region["cred_providers"] == {"ssm": True, "iam-ra": True}
    for artifact in artifacts_of(manifest):
        assert (artifact["arch"], artifact["os"]) == (ARCH, "linux")
        assert not artifact.get("gzip_uri")
        listed = operator.machine.run("curl", "-fsS", artifact["checksum_uri"]).stdout
        assert listed.startswith(f"{mirror.objects[LOCATIONS[artifact['name']]].sha256} ")


def test_a_bucket_that_will_not_do_is_named_before_any_download(
    lab: Lab, operator: Operator
) -> None:
    downloads = operator.machine.traffic.requests()
    message = diagnosis_of(operator.refused("absent"))
    assert "absent" in message
    assert re.search("not exist|no such|no bucket", message)

    eastern = operator.bucket("us-east-1")
    message = operator.refused(eastern)
    assert eastern in diagnosis_of(message)
    assert "us-east-1" in message

    guarded = operator.bucket()
    node = lab.aws.role_credentials(lab.account.arns.role, "node")
    message = operator.refused(guarded, env=node.environment())
    assert guarded in diagnosis_of(message)
    assert re.search("denied|denies|s3:ListBucket", message)
    assert operator.machine.traffic.requests() == downloads


@pytest.mark.full
def test_a_corrupt_artifact_uploads_nothing(lab: Lab, operator: Operator) -> None:
    bucket = operator.bucket()
    with operator.machine.traffic.corrupt(f"{releases.SIGNING_HELPER}.gz"):
        assert releases.SIGNING_HELPER in diagnosis_of(operator.refused(bucket))
    assert lab.aws.objects(bucket) == {}


@pytest.mark.parametrize("name", ["kubelet", "aws-iam-authenticator"])
def test_a_wrong_checksum_uploads_nothing(lab: Lab, operator: Operator, name: str) -> None:
    bucket = operator.bucket()
    key = f"{ARCH}/{name}"
    lab.aws.put_object("origin", key, "tampered")
    try:
        assert name in diagnosis_of(operator.refused(bucket, "-m", SMALL))
    finally:
        lab.aws.put_object("origin", key, key)
    assert lab.aws.objects(bucket) == {}


def test_another_architecture_and_partition_without_ssms_installer(
    lab: Lab, operator: Operator
) -> None:
    region = "cn-north-1"
    bucket = operator.bucket(region)
    keys = lab.aws.admin_credentials(region=region).environment()
    mirror = operator.sync(bucket, "-m", SMALL, "-a", FOREIGN_ARCH, "-r", region, env=keys)
    assert mirror.filename == f"manifest-{NEW}-{FOREIGN_ARCH}-linux-{mirror.stamp}.yaml"
    assert mirror.objects.keys() == CHECKED
    assert mirror.objects["eks/kubelet"].sha256 == digest(f"{FOREIGN_ARCH}/kubelet")
    assert mirror.addresses["kubelet"].startswith(f"https://{bucket}.s3.{region}.amazonaws.com.cn/")
    assert mirror.manifest["region_config"][region]["ecr_account_id"] == "918309763551"
    assert not mirror.manifest.get("ssm_releases")
    assert re.search("warn.*ssm", mirror.log, re.IGNORECASE)


def test_a_dotted_bucket_and_an_odd_prefix_stay_reachable(lab: Lab, operator: Operator) -> None:
    bucket = f"mirror.{secrets.token_hex(4)}.example"
    lab.aws.put_bucket(Bucket(bucket, public=True))
    mirror = operator.sync(bucket, "-m", SMALL, prefix="a b/c+d=é/")
    assert mirror.objects.keys() >= CHECKED
    assert {call.host for call in mirror.calls if call.operation == "PutObject"} == {S3}
    address = mirror.addresses["kubelet"]
    assert address.startswith(f"https://{S3}/{bucket}/")
    assert operator.machine.run("curl", "-fsS", address).stdout == f"{ARCH}/kubelet"


def test_objects_are_public_only_on_request(operator: Operator) -> None:
    private = operator.sync(operator.bucket(public=False, acls="allowed"), "-m", SMALL)
    assert {each.acl for each in private.objects.values()} == {""}
    assert "cannot read" in private.log

    bucket = operator.bucket(public=False, acls="allowed")
    public = operator.sync(bucket, "-m", SMALL, "--public-read")
    assert {each.acl for each in public.objects.values()} == {"public-read"}
    assert "cannot read" not in public.log


@pytest.mark.parametrize("acls", ["disabled", "blocked"])
def test_a_bucket_that_refuses_the_acl_is_explained(operator: Operator, acls: Acls) -> None:
    message = operator.refused(operator.bucket(acls=acls), "-m", SMALL, "--public-read")
    assert "ACL" in message
    assert "--public-read" in fix_of(message)


def test_credentials_come_from_a_profile_or_not_at_all(lab: Lab, operator: Operator) -> None:
    role = lab.aws.put_role("uploader", ["s3:ListBucket", "s3:PutObject"])
    keys = lab.aws.role_credentials(role, "desk").environment()
    profile = "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())
    operator.machine.write(f"{HOME}/.aws/credentials", f"[uploader]\n{profile}")
    bucket = operator.bucket()

    assert "--profile" in fix_of(operator.refused(bucket, "-m", SMALL, env={}))
    mirror = operator.sync(bucket, "-m", SMALL, "--profile", "uploader")
    uploaders = {call.principal for call in mirror.calls if call.operation == "PutObject"}
    assert [each.partition("/")[2] for each in uploaders] == ["uploader/desk"]


def test_credentials_come_from_a_web_identity_or_a_container(lab: Lab, operator: Operator) -> None:
    role = lab.aws.put_role("builder", ["s3:ListBucket", "s3:PutObject"])
    machine = operator.machine
    machine.write("/etc/token", "builder")
    web = {"AWS_WEB_IDENTITY_TOKEN_FILE": "/etc/token", "AWS_ROLE_ARN": role}
    names = ("AccessKeyId", "SecretAccessKey", "Token")
    keys = dict(zip(names, lab.aws.role_credentials(role, "a").environment().values(), strict=True))
    body = json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"})
    machine.write("/root/reply", f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}")
    answer = "sh", "-c", "head -1 > /dev/null; cat /root/reply"
    serve = ("systemd-socket-activate", "--listen=127.0.0.1:8099", "--accept", "--inetd")
    machine.run("systemd-run", *serve, *answer)
    wait_for("the endpoint", lambda: machine.sh("ss -Hltn sport 8099"))
    for variables in (web, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.1:8099/"}):
        mirror = operator.sync(operator.bucket(), "-m", SMALL, env=variables)
        uploaders = {call.principal for call in mirror.calls if call.operation == "PutObject"}
        assert [each.split("/")[1] for each in uploaders] == ["builder"]


def test_a_bucket_with_object_lock_takes_the_uploads(lab: Lab, operator: Operator) -> None:
    lab.aws.put_bucket(Bucket("locked", public=True, locked=True))
    assert operator.sync("locked", "-m", SMALL).objects.keys() >= CHECKED


def test_an_upload_outlasts_a_fault_but_not_the_timeout(lab: Lab, operator: Operator) -> None:
    client = operator.machine.source_address
    for mode in ("throttle", "drop", "time-out"):
        lab.aws.add_fault("PutObject", mode, client=client)
    mirror = operator.sync(operator.bucket(), "-m", SMALL)
    assert mirror.objects.keys() >= CHECKED
    statuses = {call.status for call in mirror.calls if call.operation == "PutObject"}
    assert statuses == {0, 200, 400, 503}

    hold = lab.aws.add_fault("PutObject", "hold", client=client, times=None)
    try:
        assert "--timeout" in operator.refused(operator.bucket(), "-m", SMALL, "-t", "2s")
        sync = f"sync-artifacts {NEW_LINE} --s3-bucket {operator.bucket()} --s3-prefix x -m {SMALL}"
        command = ("timeout", "--preserve-status", "--signal=INT", "2", "nodegraft", *sync.split())
        stopped = operator.machine.run(*command, user=USER, env=operator.keys, check=False)
        assert (stopped.returncode, "interrupted" in stopped.stderr) == (1, True)
        assert operator.machine.sh(f"find {HOME} -name '.nodegraft-*'") == ""
    finally:
        lab.aws.remove_fault(hold)


def test_an_endpoint_variable_redirects_the_uploads(operator: Operator) -> None:
    variable = "AWS_ENDPOINT_URL_S3"
    host = f"s3.{ENDPOINT_DOMAIN}"
    bucket = operator.bucket()
    message = operator.refused(bucket, env=operator.keys | {variable: f"http://{host}"})
    assert variable in diagnosis_of(message)

    mirror = operator.sync(bucket, "-m", SMALL, env=operator.keys | {variable: f"https://{host}"})
    assert {call.host for call in mirror.calls if call.principal} == {host}
    assert mirror.objects.keys() >= CHECKED


def wall_in(lab: Lab, machine: Machine) -> None:
    """Leave a prepared machine with S3, AWS's APIs and the registries, and `nodeadm` to call."""
    install(machine, "containerd", "iptables")
    machine.run("ln", "-s", BINARY, "/usr/local/bin/nodeadm")
    lab.config(machine, "iam-ra")
    for host in (*at.WEB_HOSTS, at.KUBERNETES_HOST):
        machine.traffic.break_name(host, "nxdomain")


def join_privately(machine: Machine, version: str, source: str) -> None:
    private = ("--private-mode", "-m", source)
    machine.run("nodeadm", "install", version, "-p", "iam-ra", *private)
    machine.run("nodeadm", "init", "-c", f"file://{CONFIG_PATH}", *private)


def test_a_node_joins_from_the_mirror_alone(lab: Lab, machine: Machine, mirror: Mirror) -> None:
    wall_in(lab, machine)
    machine.write("/root/manifest.yaml", mirror.text)
    downloads = machine.traffic.requests()
    packages = machine.sh("dpkg-query --show")

    join_privately(machine, NEW_LINE, "file:///root/manifest.yaml")

    lab.cluster.wait_until_ready("node", machine.name)
    assert kubelet_of(lab, machine.name) == NEW
    lab.cluster.run_pod(machine.name)
    assert machine.traffic.requests() == downloads
    assert machine.sh("dpkg-query --show") == packages


@pytest.mark.full
def test_a_node_is_upgraded_from_a_second_mirror(
    lab: Lab, machine: Machine, operator: Operator, mirror: Mirror
) -> None:
    older = operator.sync(operator.bucket(), version=OLD)
    lab.aws.put_object(older.bucket, "manifest.yaml", older.text)
    wall_in(lab, machine)
    join_privately(machine, OLD_LINE, f"https://{older.bucket}.{S3}/manifest.yaml")
    lab.cluster.wait_until_ready("node", machine.name)
    assert kubelet_of(lab, machine.name) == OLD

    machine.write("/root/newer.yaml", mirror.text)
    private = ("--private-mode", "-m", "newer.yaml")
    machine.run("nodeadm", "upgrade", NEW_LINE, "-c", f"file://{CONFIG_PATH}", *private)

    assert kubelet_of(lab, machine.name) == NEW
    assert "/root/newer.yaml" in machine.read("/var/lib/nodegraft/flags.json")
    lab.cluster.run_pod(machine.name)

    machine.sh(f"rm -r /root/newer.yaml /usr/local/bin/kubectl {CACHE}/*; nodegraft repair")
    assert f"v{NEW}" in machine.sh("kubectl version --client")


@pytest.mark.full
@needs(NODEADM)
def test_nodeadm_itself_installs_from_the_mirror(machine: Machine, mirror: Mirror) -> None:
    copy_binaries(machine, NODEADM)
    machine.write("/root/manifest.yaml", mirror.text)
    private = ("--private-mode", "-m", "file:///root/manifest.yaml")
    machine.run(NODEADM, "install", NEW_LINE, "-p", "iam-ra", *private, env=NO_METADATA)
    for name in ("kubelet", "kubectl", "aws-iam-authenticator", releases.SIGNING_HELPER):
        installed = machine.sh(f'sha256sum "$(command -v {name})"').split()[0]
        assert installed == mirror.objects[LOCATIONS[name]].sha256
    assert machine.traffic.requests() == []


@pytest.mark.parametrize("form", ["https://{bucket}/m.yaml", "file:///root/m.yaml", "m.yaml"])
def test_a_manifest_is_read_from_a_url_or_a_path(
    lab: Lab, unjoined: Machine, mirror: Mirror, form: str
) -> None:
    lab.aws.put_object(mirror.bucket, "m.yaml", mirror.text)
    unjoined.write("/root/m.yaml", mirror.text)
    source = form.format(bucket=f"{mirror.bucket}.{S3}")
    message = refusal(unjoined, "install", OLD_LINE, "-p", "iam-ra", "-m", source)
    assert f"lists only {NEW_LINE}" in message
    assert unjoined.traffic.requests("manifest.yaml") == []


@pytest.mark.parametrize(
    "command",
    [
        ("install", NEW_LINE, "-p", "iam-ra"),
        ("init", "-c", CONFIG_PATH),
        ("upgrade", NEW_LINE, "-c", CONFIG_PATH),
    ],
    ids=lambda command: command[0],
)
def test_private_mode_needs_a_manifest(
    lab: Lab, unjoined: Machine, command: tuple[str, ...]
) -> None:
    lab.config(unjoined, "iam-ra")
    with assert_unchanged(unjoined):
        message = error_of(unjoined.run("nodegraft", *command, "--private-mode", check=False))
    assert "--private-mode" in diagnosis_of(message)
    assert re.search(r"--manifest-override|-m\b", message)
