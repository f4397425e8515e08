"""Security groups and their inbound rules."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fake_aws.ec2.lookup import find, network, new_id
from fake_aws.iam import Caller
from fake_aws.network import ANY_PROTOCOL, Rule, SecurityGroup
from fake_aws.protocols.modelled import Output
from fake_aws.state import State
from fake_aws.wire import Refusal

MOST_RULES = 60
DESCRIPTION = re.compile(r"[a-zA-Z0-9. _\-:/()#,@\[\]+=&;{}!$*]{0,255}")
PROTOCOL_NAMES = {"1": "icmp", "6": "tcp", "17": "udp"}


def put(state: State, group: SecurityGroup) -> SecurityGroup:
    def numbered(rules: Iterable[Rule]) -> list[Rule]:
        return [replace(each, id=each.id or new_id("sgr")) for each in rules]

    group = replace(group, ingress=numbered(group.ingress), egress=numbered(group.egress))
    state.groups.put(group.id, group)
    state.tell_router()
    return group


def create(
    caller: Caller, vpc: str, name: str, description: str, ingress: list[Rule], tags: dict[str, str]
) -> SecurityGroup:
    state = caller.state
    find(caller, state.vpcs, "vpc", vpc)
    _check_description(description, "security group")
    _check_additions([], ingress)
    if any((each.vpc, each.name) == (vpc, name) for each in state.groups.values()):
        raise Refusal("InvalidGroup.Duplicate", f"The security group '{name}' already exists")
    group = SecurityGroup(
        new_id("sg"), vpc, name, ingress, description=description, tags=tags, region=caller.region
    )
    return put(state, group)


def delete(caller: Caller, group_id: str) -> None:
    state = caller.state
    find(caller, state.groups, "sg", group_id)
    others = [each for each in state.groups.values() if each.id != group_id]
    named = any(rule.group == group_id for each in others for rule in each.ingress + each.egress)
    if named or any(group_id in each.groups for each in state.interfaces.values()):
        raise Refusal("DependencyViolation", f"resource {group_id} has a dependent object")
    state.groups.discard(group_id)
    state.tell_router()


def rule(caller: Caller, members: Mapping[str, Any]) -> Rule:
    """From the members that CloudFormation's rules and the API's short form share."""
    protocol = members.get("IpProtocol", "").lower()
    protocol = PROTOCOL_NAMES.get(protocol, protocol)
    if not re.fullmatch(r"tcp|udp|icmp|-1|\d{1,3}", protocol):
        raise Refusal("InvalidParameterValue", f"Invalid value '{protocol}' for IP protocol.")
    ports = (members.get("FromPort", -1), members.get("ToPort", -1))
    if protocol in ("tcp", "udp") and not 0 <= ports[0] <= ports[1] <= 65535:
        message = "Invalid value for portRange. Must specify both from and to ports with TCP/UDP."
        raise Refusal("InvalidParameterValue", message)
    if protocol not in PROTOCOL_NAMES.values():
        ports = (-1, -1)
    cidr, source = members.get("CidrIp"), members.get("SourceSecurityGroupId")
    if (cidr is None) == (source is None):
        raise Refusal("InvalidParameterCombination", "A rule needs exactly one source")
    if source is not None:
        find(caller, caller.state.groups, "sg", source)
    description = members.get("Description", "")
    _check_description(description, "rule")
    return Rule(protocol, *ports, cidr and network(cidr, "CidrIp"), source, description)


def change_rules(
    caller: Caller, group_id: str, *, remove: Sequence[Rule] = (), add: Sequence[Rule] = ()
) -> list[Rule]:
    """Return those that were added, with their IDs."""
    group = find(caller, caller.state.groups, "sg", group_id)
    kept = [each for each in group.ingress if each not in remove]
    _check_additions(kept, add)
    return put(caller.state, replace(group, ingress=[*kept, *add])).ingress[len(kept) :]


def authorize(caller: Caller, group_id: str, ip_permissions: list[dict[str, Any]]) -> Output:
    change_rules(caller, group_id, add=_rules(caller, ip_permissions))
    return {"Return": True}


def revoke(caller: Caller, group_id: str, ip_permissions: list[dict[str, Any]]) -> Output:
    rules = _rules(caller, ip_permissions)
    present = find(caller, caller.state.groups, "sg", group_id).ingress
    if any(each not in present for each in rules):
        message = "The specified rule does not exist in this security group."
        raise Refusal("InvalidPermission.NotFound", message)
    change_rules(caller, group_id, remove=rules)
    return {"Return": True}


def _rules(caller: Caller, permissions: list[dict[str, Any]]) -> list[Rule]:
    rules = []
    for each in permissions:
        rules += [rule(caller, each | source) for source in each.get("IpRanges", [])]
        for pair in each.get("UserIdGroupPairs", []):
            rules.append(rule(caller, each | pair | {"SourceSecurityGroupId": pair.get("GroupId")}))
    return rules


def _check_additions(present: Sequence[Rule], added: Sequence[Rule]) -> None:
    for at, each in enumerate(added):
        if each in (*present, *added[:at]):
            what = "ALL"
            if each.protocol != ANY_PROTOCOL:
                what = (
                    f"{each.protocol.upper()}, from port: {each.from_port}, to port: {each.to_port}"
                )
            peer = each.cidr or each.group
            message = f'the specified rule "peer: {peer}, {what}, ALLOW" already exists'
            raise Refusal("InvalidPermission.Duplicate", message)
    if len(present) + len(added) > MOST_RULES:
        message = "The maximum number of rules per security group has been reached."
        raise Refusal("RulesPerSecurityGroupLimitExceeded", message)


def _check_description(text: str, kind: str) -> None:
    if not DESCRIPTION.fullmatch(text):
        raise Refusal(
            "InvalidParameterValue",
            f"Invalid {kind} description. Valid descriptions are strings less than 256 characters "
            "from the following set:  a-zA-Z0-9. _-:/()#,@[]+=&;{}!$*",
        )
