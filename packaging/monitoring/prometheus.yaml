# For a Prometheus that runs in the cluster, with the rights in rbac.yaml.
# The rules and the dashboard go by these job names, and by the labels node, hostname and zone.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - alerts.yaml

scrape_configs:
  # Every node of the overlay. Each needs `metrics.listen: overlay`, which a NodeGroup can give.
  - job_name: nodegraft-nodes
    kubernetes_sd_configs:
      - role: node
    relabel_configs:
      - source_labels: [__meta_kubernetes_node_annotationpresent_nodegraft_io_overlay]
        regex: "true"
        action: keep
      - source_labels: [__meta_kubernetes_node_address_InternalIP]
        replacement: $1:9641
        target_label: __address__
      - source_labels: [__meta_kubernetes_node_name]
        target_label: node
      - source_labels: [__meta_kubernetes_node_label_nodegraft_io_hostname]
        target_label: hostname
      - source_labels: [__meta_kubernetes_node_label_topology_kubernetes_io_zone]
        target_label: zone

  # List the addresses that the hubs have in their `metrics.listen`, such as 10.0.4.10:9642.
  - job_name: nodegraft-hubs
    static_configs:
      - targets: []

  # The controller of a cluster that has no hub.
  - job_name: nodegraft-controller
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [nodegraft-system]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_phase, __meta_kubernetes_pod_container_port_name]
        regex: Running;metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
