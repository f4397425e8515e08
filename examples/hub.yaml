apiVersion: nodegraft.io/v1alpha1
kind: HubConfig
spec:
  cluster:
    kubeconfig: /etc/nodegraft/hub.kubeconfig
  advertise: hub.example.com:443
  subnets:
    - {id: nodes, cidr: 10.200.0.0/20, use: node}
    - {id: pods, cidr: 10.208.0.0/12, use: pod, nodePrefix: 24}
  gateway:
    networks: [10.0.0.0/16]
