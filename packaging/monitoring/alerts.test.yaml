# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a node is unreachable after 15 minutes, and not for a reboot
    interval: 1m
    input_series:
      - {series: 'up{job="nodegraft-nodes", node="mi-1", hostname="till"}', values: 0x30}
      - {series: 'up{job="nodegraft-nodes", node="mi-2"}', values: 1x10 0x5 1x15}
      - {series: 'up{job="kubelet"}', values: 0x30}
    alert_rule_test:
      - {alertname: NodegraftNodeUnreachable, eval_time: 14m}
      - alertname: NodegraftNodeUnreachable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: nodegraft-nodes, node: mi-1, hostname: till}
            exp_annotations:
              summary: till cannot be scraped
              description: Run `nodegraft nodes mi-1`. If it is healthy there, check that it has `metrics.listen` set to `overlay`.

  - name: a lost scrape hides no fault, and a repair ends it
    interval: 1m
    input_series:
      - {series: 'nodegraft_healthy{node="mi-1", hostname="till"}', values: 0x8 stale 0x10 1x10}
      - {series: 'nodegraft_healthy{node="mi-2"}', values: 1x30}
      - {series: 'nodegraft_policy_up_to_date{hostname="till"}', values: 0x8 stale 0x10 1x10}
      - {series: 'nodegraft_policy_up_to_date{hostname="other"}', values: 1x30}
    alert_rule_test:
      - {alertname: NodegraftNodeUnhealthy, eval_time: 14m}
      - alertname: NodegraftNodeUnhealthy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: mi-1, hostname: till}
            exp_annotations:
              summary: till is not healthy
              description: "`nodegraft nodes mi-1` shows the findings."
      - {alertname: NodegraftNodeUnhealthy, eval_time: 22m}
      - alertname: NodegraftPolicyOutOfDate
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, hostname: till}
            exp_annotations:
              summary: till gets no NetworkPolicy rules from a hub
              description: It enforces those that it had. Run `nodegraft hub check`.
      - {alertname: NodegraftPolicyOutOfDate, eval_time: 22m}

  - name: repairs of all kinds add up, and a reboot's reset of the count is none
    interval: 5m
    input_series:
      - {series: 'nodegraft_repairs_total{hostname="till", kind="file"}', values: 1+1x8 9x30}
      - {series: 'nodegraft_repairs_total{hostname="till", kind="unit"}', values: 1+1x8 9x30}
      - {series: 'nodegraft_repairs_total{hostname="other", kind="file"}', values: 40x5 1x30}
    alert_rule_test:
      - {alertname: NodegraftRepairsRecurring, eval_time: 1h}
      - alertname: NodegraftRepairsRecurring
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, hostname: till}
            exp_annotations:
              summary: till keeps needing repairs
              description: Other software may be undoing them. The Node's Events name each one.

  - name: a certificate runs out on a node that is off for the night
    interval: 1h
    input_series:
      # 14 days and 2 hours
      - {series: 'nodegraft_certificate_expiry_timestamp_seconds{hostname="till"}', values: 1216800 stale}
      - {series: 'nodegraft_certificate_expiry_timestamp_seconds{hostname="renewed"}', values: 1216800 9999999x5}
    alert_rule_test:
      - {alertname: NodegraftCertificateExpiring, eval_time: 1h}
      - alertname: NodegraftCertificateExpiring
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: warning, hostname: till}
            exp_annotations:
              summary: The Roles Anywhere certificate of till expires within 14 days
              description: nodegraft cannot renew it, and without it the node drops out of the cluster.

  - name: a reboot may wait for a weekend
    interval: 30m
    input_series:
      - {series: 'nodegraft_reboot_needed{hostname="till"}', values: 1x150}
      - {series: 'nodegraft_reboot_needed{hostname="rebooted"}', values: 1x100 0x50}
    alert_rule_test:
      - {alertname: NodegraftRebootNeeded, eval_time: 71h}
      - alertname: NodegraftRebootNeeded
        eval_time: 73h
        exp_alerts:
          - exp_labels: {severity: info, hostname: till}
            exp_annotations:
              summary: till has needed a reboot for 3 days
              description: Run `nodegraft reboot`, or set `reboot` to `IfNeeded` in its NodeGroup.

  - name: a hub is lost, and the other does not take over
    interval: 1m
    input_series:
      - {series: 'up{job="nodegraft-hubs", instance="a:9642"}', values: 1x4 0x20}
      - {series: 'up{job="nodegraft-hubs", instance="b:9642"}', values: 1x25}
      - {series: 'nodegraft_hub_role{instance="a:9642", role="gateway"}', values: 1x4 stale}
      - {series: 'nodegraft_hub_role{instance="b:9642", role="gateway"}', values: 0x15 1x10}
      - {series: 'nodegraft_overlay_hub_connected{node="mi-1", hub="a:443"}', values: 1x4 0x20}
      - {series: 'nodegraft_overlay_hub_connected{node="mi-2", hub="a:443"}', values: 1x4 0x20}
      - {series: 'nodegraft_overlay_hub_connected{node="mi-1", hub="b:443"}', values: 1x25}
      - {series: 'nodegraft_overlay_hub_connected{node="mi-2", hub="b:443"}', values: 0x25}
    alert_rule_test:
      - {alertname: NodegraftHubDown, eval_time: 9m}
      - alertname: NodegraftHubDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: nodegraft-hubs, instance: "a:9642"}
            exp_annotations:
              summary: The hub at a:9642 cannot be scraped
              description: Run `nodegraft hub check`.
      - alertname: NodegraftHubUnreachable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, hub: "a:443"}
            exp_annotations:
              summary: Most nodes have no connection to the hub a:443
              description: Run `nodegraft hub check`.
      - alertname: NodegraftNoGateway
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No hub holds the VPC's routes
              description: The control plane may not reach nodes and pods. Run `nodegraft hub check`.
      - {alertname: NodegraftNoGateway, eval_time: 17m}

  - name: a hub without route tables needs no gateway, and a cluster without groups no leader
    interval: 1m
    input_series:
      - {series: 'nodegraft_hub_role{role="gateway"}', values: 0x30}
      - {series: nodegraft_controller_groups, values: 0x30}
      - {series: nodegraft_controller_leader, values: 0x30}
    alert_rule_test:
      - {alertname: NodegraftNoGateway, eval_time: 30m}
      - {alertname: NodegraftNoLeader, eval_time: 30m}
      - {alertname: NodegraftControllerDown, eval_time: 30m}

  - name: one replica of the controller is enough
    interval: 1m
    input_series:
      - {series: 'up{job="nodegraft-controller", pod="a"}', values: 1x15 0x15}
      - {series: 'up{job="nodegraft-controller", pod="b"}', values: 0x30}
      - {series: 'nodegraft_controller_groups{pod="a"}', values: 2x30}
      - {series: 'nodegraft_controller_leader{pod="a"}', values: 1x15 0x15}
      - {series: 'nodegraft_controller_leader{pod="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: NodegraftControllerDown, eval_time: 15m}
      - {alertname: NodegraftNoLeader, eval_time: 15m}
      - alertname: NodegraftControllerDown
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No pod of the NodeGroup controller can be scraped
              description: Look at the pods in nodegraft-system.
      - alertname: NodegraftNoLeader
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No controller leads the NodeGroups
              description: No rollout goes on. The log of the hub or the controller says why.

  - name: a failure outlasts a change of leader
    interval: 1m
    input_series:
      - {series: 'nodegraft_group_failed{group="shops", instance="a"}', values: 1x2 stale}
      - {series: 'nodegraft_group_failed{group="shops", instance="b"}', values: _ _ _ 1x10}
      - {series: 'nodegraft_group_failed{group="labs", instance="b"}', values: 0x10}
    alert_rule_test:
      - alertname: NodegraftRolloutFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, group: shops}
            exp_annotations:
              summary: The rollout of the NodeGroup shops has stopped
              description: "`kubectl describe nodegroup shops` has the cause."

  - name: a retry does not end a block, and a paused group has none
    interval: 5m
    input_series:
      - {series: 'nodegraft_group_nodes{group="shops", state="blocked"}', values: 1x30 0 1x50}
      - {series: 'nodegraft_group_paused{group="shops"}', values: 0x80}
      - {series: 'nodegraft_group_nodes{group="paused", state="blocked"}', values: 1x80}
      - {series: 'nodegraft_group_paused{group="paused"}', values: 1x80}
      - {series: 'nodegraft_group_nodes{group="done", state="current"}', values: 3x80}
      - {series: 'nodegraft_group_paused{group="done"}', values: 0x80}
    alert_rule_test:
      - {alertname: NodegraftRolloutBlocked, eval_time: 5h}
      - alertname: NodegraftRolloutBlocked
        eval_time: 6h10m
        exp_alerts:
          - exp_labels: {severity: warning, group: shops}
            exp_annotations:
              summary: Nodes of the NodeGroup shops have been blocked for 6 hours
              description: "`kubectl describe nodegroup shops` says what holds them."
