# A node in a pool. The second and third documents are as EKS Auto Mode has them.
# The hub's subnets and security groups must carry the tags below: see docs/pools.md.
apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  cluster: {name: prod, region: us-west-2}
  hybrid:
    ssm:
      activationId: 00000000-0000-4000-8000-000000000000
      activationCode: replace-with-your-code
  overlay: {hub: hub.example.com}
  node: {zone: rack-a}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: batch
spec:
  template:
    metadata:
      labels: {team: data}
    spec:
      nodeClassRef: {group: eks.amazonaws.com, kind: NodeClass, name: private-pods}
      taints:
        - {key: batch, value: "true", effect: PreferNoSchedule}
      requirements:
        - {key: topology.kubernetes.io/zone, operator: In, values: [rack-a, rack-b]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
  limits: {cpu: "1000", memory: 1000Gi}
  disruption: {consolidationPolicy: WhenEmpty}
---
apiVersion: eks.amazonaws.com/v1
kind: NodeClass
metadata:
  name: private-pods
spec:
  role: MyNodeRole
  subnetSelectorTerms:
    - tags: {kubernetes.io/role/internal-elb: "1"}
  podSubnetSelectorTerms:
    - tags: {kubernetes.io/role/cni: "1"}
  podSecurityGroupSelectorTerms:
    - tags: {Name: eks-pod-sg}
