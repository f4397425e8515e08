groups:
  - name: nodegraft-nodes
    rules:
      - alert: NodegraftNodeUnreachable
        expr: up{job="nodegraft-nodes"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hostname }} cannot be scraped"
          description: Run `nodegraft nodes {{ $labels.node }}`. If it is healthy there, check that it has `metrics.listen` set to `overlay`.

      - alert: NodegraftNodeUnhealthy
        # A link that drops a scrape now and then must not start the wait over.
        expr: last_over_time(nodegraft_healthy[5m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hostname }} is not healthy"
          description: "`nodegraft nodes {{ $labels.node }}` shows the findings."

      - alert: NodegraftRepairsRecurring
        expr: sum without (kind) (increase(nodegraft_repairs_total[6h])) > 10
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hostname }} keeps needing repairs"
          description: Other software may be undoing them. The Node's Events name each one.

      - alert: NodegraftCertificateExpiring
        expr: last_over_time(nodegraft_certificate_expiry_timestamp_seconds[1d]) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The Roles Anywhere certificate of {{ $labels.hostname }} expires within 14 days
          description: nodegraft cannot renew it, and without it the node drops out of the cluster.

      - alert: NodegraftPolicyOutOfDate
        expr: last_over_time(nodegraft_policy_up_to_date[5m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hostname }} gets no NetworkPolicy rules from a hub"
          description: It enforces those that it had. Run `nodegraft hub check`.

      - alert: NodegraftRebootNeeded
        expr: last_over_time(nodegraft_reboot_needed[1h]) == 1
        for: 3d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.hostname }} has needed a reboot for 3 days"
          description: Run `nodegraft reboot`, or set `reboot` to `IfNeeded` in its NodeGroup.

  - name: nodegraft-hubs
    rules:
      - alert: NodegraftHubDown
        expr: up{job="nodegraft-hubs"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub at {{ $labels.instance }} cannot be scraped
          description: Run `nodegraft hub check`.

      - alert: NodegraftHubUnreachable
        expr: avg by (hub) (nodegraft_overlay_hub_connected) < 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most nodes have no connection to the hub {{ $labels.hub }}
          description: Run `nodegraft hub check`.

      - alert: NodegraftNoGateway
        # Hubs that keep no route tables never have a gateway.
        expr: |
          max(nodegraft_hub_role{role="gateway"}) == 0
            and max(max_over_time(nodegraft_hub_role{role="gateway"}[1d])) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No hub holds the VPC's routes
          description: The control plane may not reach nodes and pods. Run `nodegraft hub check`.

  - name: nodegraft-groups
    rules:
      - alert: NodegraftControllerDown
        expr: max(up{job="nodegraft-controller"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No pod of the NodeGroup controller can be scraped
          description: Look at the pods in nodegraft-system.

      - alert: NodegraftNoLeader
        expr: max(nodegraft_controller_groups) > 0 and max(nodegraft_controller_leader) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No controller leads the NodeGroups
          description: No rollout goes on. The log of the hub or the controller says why.

      - alert: NodegraftRolloutFailed
        expr: max by (group) (nodegraft_group_failed) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The rollout of the NodeGroup {{ $labels.group }} has stopped
          description: "`kubectl describe nodegroup {{ $labels.group }}` has the cause."

      - alert: NodegraftRolloutBlocked
        # A blocked node counts as updating each time that it is asked again.
        expr: |
          max by (group) (max_over_time(nodegraft_group_nodes{state="blocked"}[10m])) > 0
            and max by (group) (nodegraft_group_paused) == 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Nodes of the NodeGroup {{ $labels.group }} have been blocked for 6 hours
          description: "`kubectl describe nodegroup {{ $labels.group }}` says what holds them."
