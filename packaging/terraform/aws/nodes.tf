# The nodes' role, the way in which they assume it, and its access entry.

locals {
  uses_ssm = var.ca_certificate == null
  ssm_trust = [{
    Effect    = "Allow"
    Action    = "sts:AssumeRole"
    Principal = { Service = "ssm.amazonaws.com" }
    Condition = {
      StringEquals = { "aws:SourceAccount" = local.account }
      ArnLike      = { "aws:SourceArn" = "arn:${local.partition}:ssm:${local.region}:${local.account}:*" }
    }
  }]
  # The session's name becomes the node's, so it must be the one in the certificate.
  certificate_trust = flatten([for anchor in aws_rolesanywhere_trust_anchor.nodes : [
    {
      Effect    = "Allow"
      Action    = ["sts:TagSession", "sts:SetSourceIdentity"]
      Principal = { Service = "rolesanywhere.amazonaws.com" }
      Condition = { ArnEquals = { "aws:SourceArn" = anchor.arn } }
    },
    {
      Effect    = "Allow"
      Action    = "sts:AssumeRole"
      Principal = { Service = "rolesanywhere.amazonaws.com" }
      Condition = {
        ArnEquals    = { "aws:SourceArn" = anchor.arn }
        StringEquals = { "sts:RoleSessionName" = "$${aws:PrincipalTag/x509Subject/CN}" }
      }
    },
  ]])
}

resource "aws_iam_role" "node" {
  name = "${local.name}-node"
  assume_role_policy = (local.uses_ssm
    ? jsonencode({ Version = "2012-10-17", Statement = local.ssm_trust })
    : jsonencode({ Version = "2012-10-17", Statement = local.certificate_trust })
  )

  lifecycle {
    # Another name would be another role, and would cut off every node.
    ignore_changes = [name]
  }
}

resource "aws_iam_role_policy" "node" {
  role = aws_iam_role.node.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect   = "Allow"
        Action   = ["eks:DescribeCluster", "eks:ListAccessEntries", "eks-auth:AssumeRoleForPodIdentity"]
        Resource = data.aws_eks_cluster.this.arn
      },
      {
        Effect    = "Allow"
        Action    = "ssm:DeregisterManagedInstance"
        Resource  = "arn:${local.partition}:ssm:${local.region}:${local.account}:managed-instance/*"
        Condition = { StringEquals = { "ssm:resourceTag/EKSClusterARN" = data.aws_eks_cluster.this.arn } }
      },
      { Effect = "Allow", Action = "ssm:DescribeInstanceInformation", Resource = "*" },
    ]
  })
}

resource "aws_iam_role_policy_attachment" "node" {
  for_each   = toset(compact(["AmazonEC2ContainerRegistryPullOnly", local.uses_ssm ? "AmazonSSMManagedInstanceCore" : ""]))
  role       = aws_iam_role.node.name
  policy_arn = "arn:${local.partition}:iam::aws:policy/${each.key}"
}

resource "aws_eks_access_entry" "node" {
  cluster_name  = var.cluster_name
  principal_arn = aws_iam_role.node.arn
  type          = "HYBRID_LINUX"
}

resource "aws_ssm_activation" "nodes" {
  count              = local.uses_ssm ? 1 : 0
  description        = "Nodes of ${var.cluster_name}"
  iam_role           = aws_iam_role.node.name
  registration_limit = var.registrations
  expiration_date    = var.activation_expires
  tags               = { EKSClusterARN = data.aws_eks_cluster.this.arn }
  depends_on         = [aws_iam_role_policy.node, aws_iam_role_policy_attachment.node, aws_eks_access_entry.node]
}

resource "aws_rolesanywhere_trust_anchor" "nodes" {
  count   = local.uses_ssm ? 0 : 1
  name    = "${local.name}-nodes"
  enabled = true

  source {
    source_type = "CERTIFICATE_BUNDLE"

    source_data {
      x509_certificate_data = var.ca_certificate
    }
  }
}

resource "aws_rolesanywhere_profile" "nodes" {
  count                    = local.uses_ssm ? 0 : 1
  name                     = "${local.name}-nodes"
  enabled                  = true
  role_arns                = [aws_iam_role.node.arn]
  accept_role_session_name = true
}
