"""From samples to the results file and its table."""

import statistics
from dataclasses import dataclass
from typing import Any

type Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Target:
    key: str
    measured: str
    against: str | None
    limit: float | None
    is_minimum: bool = False

    def value(self, samples: Samples) -> float | None:
        """A ratio is one of medians."""
        if not all(key in samples for key in (self.measured, self.against) if key):
            return None
        divisor = statistics.median(samples[self.against]) if self.against else 1
        return statistics.median(samples[self.measured]) / divisor

    def goal(self) -> str:
        if self.limit is None:
            return "no target"
        return f"{self.limit} or {'more' if self.is_minimum else 'less'}"

    def verdict(self, value: float | None) -> str:
        if value is None:
            return "not measured"
        if self.limit is None:
            return ""
        return (
            "met" if (value >= self.limit if self.is_minimum else value <= self.limit) else "MISSED"
        )


TARGETS = (
    Target("join_vs_nodeadm", "join_s.nodegraft", "join_s.nodeadm", 0.5),
    Target("join_verified_vs_nodeadm", "join_verified_s", "join_s.nodeadm", 0.5),
    Target("join_vs_floor", "join_s.nodegraft", "join_s.floor", 1.5),
    Target("reboot_vs_floor", "reboot_s.nodegraft", "reboot_s.floor", 1.3),
    Target("tcp_vs_wireguard_go", "tcp_gbit.nodegraft", "tcp_gbit.wireguard_go", 2.5, True),
    Target(
        "loaded_rtt_vs_wireguard_go", "loaded_rtt_ms.nodegraft", "loaded_rtt_ms.wireguard_go", 0.25
    ),
    Target(
        "loaded_vs_eight_streams",
        "loaded_gbit.nodegraft",
        "eight_streams_gbit.nodegraft",
        0.95,
        True,
    ),
    Target("hard_nat_direct_share", "hard_nat_direct_share.nodegraft", None, 0.9, True),
    Target("ping_vs_wireguard_go", "ping_ms.nodegraft", "ping_ms.wireguard_go", 0.7),
    Target("relay_vs_direct", "relay_gbit.nodegraft", "tcp_gbit.nodegraft", 0.3, True),
    Target("lossy_relay_vs_direct", "lossy_mbit.udp_relay", "lossy_mbit.direct", 0.8, True),
    Target("lossy_tcp_relay_vs_direct", "lossy_mbit.tcp_relay", "lossy_mbit.direct", None),
    Target("token_vs_authenticator", "token_ms.nodegraft", "token_ms.authenticator", 0.25),
    Target("noop_ms", "noop_ms", None, 100),
    Target("idle_rss_mb", "idle_rss_mb", None, None),
    Target("idle_anon_mb", "idle_anon_mb", None, 15),
    Target("hub_vs_handshake", "hub_node_ms.1000", "hub_handshake_ms.1000", 10),
    Target("hub_peak_mb_5000", "hub_peak_mb.5000", None, 400),
    Target("hub_peak_mb_5000_with_policies", "hub_peak_mb.5000_with_policies", None, None),
    Target("hub_restart_kb_per_node", "hub_restart_kb.5000", None, 20),
    Target("policy_tcp_vs_none", "policy_tcp_gbit.1000", "policy_tcp_gbit.0", 0.95, True),
    Target(
        "policy_connect_vs_none", "policy_connects_per_s.1000", "policy_connects_per_s.0", 0.9, True
    ),
    Target("policy_apply_ms", "policy_apply_ms", None, 500),
    Target("policy_restore_ms", "policy_restore_ms", None, 1000),
    Target("offline_boot_extra_s", "offline_boot_extra_s", None, 10),
    Target("pod_start_vs_no_autonomy", "pod_start_ms.on", "pod_start_ms.off", 1.1),
    Target("autonomy_anon_mb", "autonomy_anon_mb", None, None),
    Target("autonomy_idle_written_kb", "autonomy_idle_written_kb", None, None),
    Target("controller_cpu_ms", "controller_cpu_ms", None, None),
    Target("controller_peak_mb", "controller_peak_mb", None, None),
    Target("controller_api_calls", "controller_api_calls", None, None),
)


def results(samples: Samples) -> dict[str, Any]:
    spread = {
        key: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for key, values in sorted(samples.items())
    }
    return {each.key: each.value(samples) for each in TARGETS} | {
        "spread": spread,
        "samples": samples,
    }


def rounded(value: float | None) -> str:
    return "null" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(found: dict[str, Any]) -> str:
    lines = [
        f"{key:34}{rounded(each['median']):>8}  ({rounded(each['min'])} to {rounded(each['max'])})"
        for key, each in found["spread"].items()
    ]
    lines.append("")
    for target in TARGETS:
        value = found[target.key]
        line = f"{target.key:34}{rounded(value):>8}  {target.goal():14}{target.verdict(value)}"
        lines.append(line.rstrip())
    return "\n".join(lines)
