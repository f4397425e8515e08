# The least that joins a node through an SSM hybrid activation.
apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  cluster:
    name: prod
    region: us-west-2
  hybrid:
    ssm:
      activationId: 00000000-0000-4000-8000-000000000000
      activationCode: replace-with-your-code
