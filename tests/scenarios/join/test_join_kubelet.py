"""kubelet runs with the settings, flags and paths that nodeadm would have given it."""

import json
import math
from typing import Any

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.joined import join

pytestmark = pytest.mark.preinstalled

CIPHERS = {
    *(
        f"TLS_ECDHE_{key}_WITH_{cipher}"
        for key in ("ECDSA", "RSA")
        for cipher in ("AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305")
    ),
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
}
SETTINGS: dict[str, Any] = {
    "address": "0.0.0.0",
    "authentication": {
        "anonymous": {"enabled": False},
        "webhook": {"enabled": True, "cacheTTL": "2m0s"},
        "x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"},
    },
    "authorization": {
        "mode": "Webhook",
        "webhook": {"cacheAuthorizedTTL": "5m0s", "cacheUnauthorizedTTL": "30s"},
    },
    "cgroupDriver": "systemd",
    "cgroupRoot": "/",
    "kubeReservedCgroup": "/runtime",
    "systemReservedCgroup": "/system",
    "clusterDomain": "cluster.local",
    "clusterDNS": [str(at.SERVICES[10])],
    "hairpinMode": "hairpin-veth",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "evictionHard": {
        "memory.available": "100Mi",
        "nodefs.available": "10%",
        "nodefs.inodesFree": "5%",
    },
    "featureGates": {"RotateKubeletServerCertificate": True},
    "protectKernelDefaults": True,
    "serverTLSBootstrap": True,
    "serializeImagePulls": False,
    "maxPods": 110,
}


def shares(amount: int, *bands: tuple[float, float]) -> list[float]:
    """Each band is a width and the percentage that is reserved of it."""
    taken = []
    left = float(amount)
    for width, percent in bands:
        taken.append(min(left, width) * percent / 100)
        left -= min(left, width)
    return taken


def reserved_millicores(cpus: int) -> int:
    bands = (1000, 6), (1000, 1), (2000, 0.5), (math.inf, 0.25)
    return sum(map(math.floor, shares(cpus * 1000, *bands)))


def reserved_gibibytes(kibibytes: int) -> int:
    bands = (4, 25), (4, 20), (8, 10), (112, 6), (math.inf, 2)
    return math.floor(sum(shares(kibibytes >> 20, *bands)) + 0.5)


def test_kubelet_is_set_up_as_by_nodeadm(lab: Lab, machine: Machine) -> None:
    joined = join(lab, machine, "ssm")
    settings = joined.kubelet_settings()

    assert {key: settings.get(key) for key in SETTINGS} == SETTINGS
    assert set(settings["tlsCipherSuites"]) == CIPHERS
    assert settings["logging"]["verbosity"] == 2
    assert not settings.get("readOnlyPort")
    assert not settings.get("staticPodPath")

    capacity = joined.node()["status"]["capacity"]
    assert settings["kubeReserved"] == {
        "cpu": f"{reserved_millicores(int(capacity['cpu']))}m",
        "memory": f"{reserved_gibibytes(int(capacity['memory'].removesuffix('Ki')))}Gi",
        "ephemeral-storage": "1Gi",
    }

    arguments = " ".join(joined.kubelet_arguments()).replace("config /", "config=/").split()
    assert {
        "--config=/etc/kubernetes/kubelet/config.json",
        "--kubeconfig=/var/lib/kubelet/kubeconfig",
        "--cloud-provider=",
        f"--hostname-override={joined.name}",
        "--image-credential-provider-bin-dir=/etc/eks/image-credential-provider",
        "--image-credential-provider-config=/etc/eks/image-credential-provider/config.json",
    } <= set(arguments)
    assert machine.read("/etc/kubernetes/pki/ca.crt") == lab.cluster.ca.certificate.read_text()
    assert machine.sh("systemctl show --value --property=Slice kubelet") == "runtime.slice"

    images = json.loads(machine.read("/etc/eks/image-credential-provider/config.json"))
    [provider] = images["providers"]
    suffixes = ("amazonaws.com", "amazonaws.com.cn", "c2s.ic.gov", "sc2s.sgov.gov")
    registries = {"*.dkr.ecr-fips.*.amazonaws.com", *(f"*.dkr.ecr.*.{each}" for each in suffixes)}
    assert provider["name"] == "ecr-credential-provider"
    assert registries <= set(provider["matchImages"])
