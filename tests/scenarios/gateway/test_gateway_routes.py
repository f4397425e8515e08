"""What the gateway writes in the VPC's route tables, and what it leaves alone."""

import json
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from lab.host import wait_for
from lab.hub import UNIT, Hub
from lab.vpc import plan
from lab.vpc.instance import VpcLab
from lab.vpc.layouts import ROUTES
from support.gateway import (
    NODES,
    PODS,
    RANGES,
    TIMEOUT,
    interface_of,
    lease_holder,
    restart_hubs,
    roles,
    route_writes,
    targets,
    wait_for_routes,
)
from support.node import outage


def clear_routes(vpc: VpcLab) -> None:
    for table in plan.TABLES:
        for each in RANGES:
            vpc.aws.set_route(table, each, None)


def test_the_least_policy_is_enough_to_make_and_move_the_routes(vpc: VpcLab) -> None:
    """The lab's hubs have no other permissions, and no kubeconfig in their configuration."""
    since = time.time()
    with outage(vpc, "hub"):
        clear_routes(vpc)
    leader, standby = roles(vpc)
    for table in plan.TABLES:
        assert vpc.aws.routes(table) == ROUTES | dict.fromkeys(RANGES, interface_of(vpc, leader))
    leader.stop()
    try:
        assert targets(vpc) == {interface_of(vpc, standby)}
        assert leader.machine.sh(f"systemctl show --value --property=Result {UNIT}") == "success"
    finally:
        leader.start()
    assert roles(vpc) == (standby, leader)

    calls = [each for each in vpc.aws.calls(since=since) if f"/{plan.HUB_ROLE}/" in each.principal]
    needed = {each.partition(":")[2] for each in plan.HUB_ACTIONS}
    assert {each.operation for each in calls} - {"TokenReview", "GetCallerIdentity"} == needed
    assert {each.error for each in calls} <= {"", "DryRunOperation"}


@pytest.mark.full
def test_routes_that_are_not_the_hubs_own_are_left_and_reported(vpc: VpcLab) -> None:
    first, appliance = vpc.hub, vpc.attachment(plan.CLOUD_NODE).interface.id
    foreign = {
        plan.MAIN_TABLE: {NODES: appliance, "10.200.0.0/16": interface_of(vpc, first)},
        plan.BALANCER_TABLE: {PODS: plan.TRANSIT_GATEWAY, "10.127.9.0/24": appliance},
    }
    with ExitStack() as undo:
        undo.callback(restart_hubs, vpc, first.settings)
        vpc.stop("hub")
        for table, routes in foreign.items():
            for destination, target in routes.items():
                vpc.aws.set_route(table, destination, target)
                undo.callback(vpc.aws.set_route, table, destination, None)

        for hub in vpc.hubs:
            since = int(time.time())
            hub.start()
            own = dict.fromkeys(RANGES, interface_of(vpc, hub))
            expected = [ROUTES | own | foreign[table] for table in plan.TABLES]
            log = f"journalctl --unit=nodegraft-hub --since=@{since}"

            def looked(hub: Hub = hub, expected: object = expected, log: str = log) -> bool:
                reported = all(each in hub.machine.sh(log) for each in (NODES, PODS, *plan.TABLES))
                leads = lease_holder(vpc) == hub.name
                return reported and leads and list(map(vpc.aws.routes, plan.TABLES)) == expected

            wait_for(f"{hub.name} to move its own routes and report the others", looked, TIMEOUT)
            printed = hub.machine.run("nodegraft", "hub", "check", "-o", "json", check=False).stdout
            (check,) = (c for c in json.loads(printed)["checks"] if c["name"] == "route-tables")
            assert check["result"] == "fail"
            hub.stop()
            assert list(map(vpc.aws.routes, plan.TABLES)) == expected


@pytest.mark.full
def test_lost_and_stale_routes_are_corrected_and_correct_ones_are_not_written(vpc: VpcLab) -> None:
    leader, standby = roles(vpc)
    since = time.time()
    vpc.aws.set_route(plan.MAIN_TABLE, PODS, None)
    vpc.aws.set_route(plan.BALANCER_TABLE, NODES, interface_of(vpc, standby))
    wait_for_routes(vpc, leader)
    corrected = time.time()
    wait_for(
        "another resync", lambda: vpc.aws.calls("DescribeRouteTables", since=corrected), TIMEOUT
    )
    assert sorted(route_writes(vpc, since)) == ["CreateRoute", "ReplaceRoute"]


@pytest.mark.full
def test_a_table_that_is_not_listed_is_not_written(vpc: VpcLab) -> None:
    settings = vpc.hub.settings
    try:
        with outage(vpc, "hub"):
            clear_routes(vpc)
            for hub in vpc.hubs:
                hub.configure(replace(settings, route_tables=[plan.BALANCER_TABLE]))
        routes = vpc.aws.routes
        wait_for("routes", lambda: routes(plan.BALANCER_TABLE).keys() >= set(RANGES), TIMEOUT)
        vpc.stop("hub")
        assert routes(plan.MAIN_TABLE) == ROUTES
    finally:
        restart_hubs(vpc, settings)


@pytest.mark.full
def test_a_table_that_a_reload_adds_is_written_by_the_same_gateway(vpc: VpcLab) -> None:
    settings, (leader, _) = vpc.hub.settings, roles(vpc)

    def reload(tables: list[str] | None) -> None:
        for hub in vpc.hubs:
            hub.configure(replace(settings, route_tables=tables))
            hub.run("reload")

    try:
        reload([plan.MAIN_TABLE])
        for cidr in RANGES:
            vpc.aws.set_route(plan.BALANCER_TABLE, cidr, None)
    finally:
        reload(settings.route_tables)
    assert roles(vpc)[0].name == leader.name
