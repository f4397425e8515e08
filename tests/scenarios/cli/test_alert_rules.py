"""The alert rules of packaging/monitoring, by promtool."""

import yaml

from lab.assets.prometheus import promtool
from lab.host import run
from support.prometheus import SHIPPED, rules


def test_the_rules_pass_their_tests_and_each_fires_in_one() -> None:
    tests = SHIPPED / "alerts.test.yaml"
    run(promtool(), "check", "rules", "--lint-fatal", SHIPPED / "alerts.yaml")
    run(promtool(), "test", "rules", tests)
    groups = yaml.safe_load(tests.read_text())["tests"]
    cases = [case for group in groups for case in group["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in rules()}
