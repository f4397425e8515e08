# Two hubs. Each has an interface and an address that outlive its instance, so that neither the VPC's
# routes nor the nodes' configuration change when it is replaced.

locals {
  shared   = var.hubs == null ? 0 : 1
  replicas = 2 * local.shared
  vpc      = data.aws_eks_cluster.this.vpc_config[0]
  networks = flatten([for each in data.aws_vpc.this : each.cidr_block_associations[*].cidr_block])
  ranges   = var.hubs == null ? [] : [var.hubs.node_cidr, var.hubs.pod_cidr]

  # EKS may put the API server's interfaces in any of the cluster's subnets. One with no route table of
  # its own follows the main one.
  finds_route_tables = var.hubs != null && try(var.hubs.route_table_ids, null) == null
  route_tables = local.finds_route_tables ? sort(distinct([
    for each in data.aws_route_tables.of_subnet : try(each.ids[0], data.aws_vpc.this[0].main_route_table_id)
  ])) : try(var.hubs.route_table_ids, [])

  dns_rules = try(var.hubs.open_dns, false) ? setproduct(["udp", "tcp"], local.ranges) : []
}

data "aws_vpc" "this" {
  count = local.shared
  id    = local.vpc.vpc_id
}

data "aws_route_tables" "of_subnet" {
  for_each = local.finds_route_tables ? toset(local.vpc.subnet_ids) : toset([])
  vpc_id   = local.vpc.vpc_id

  filter {
    name   = "association.subnet-id"
    values = [each.key]
  }
}

check "hubs_reach_the_api_server" {
  assert {
    condition = local.vpc.endpoint_private_access || contains(local.vpc.public_access_cidrs, "0.0.0.0/0") || alltrue([
      for each in aws_eip.hub : contains(local.vpc.public_access_cidrs, "${each.public_ip}/32")
    ])
    error_message = "The cluster's publicAccessCidrs may shut the hubs out. Switch its endpointPrivateAccess on, or add the hubs' addresses to that list."
  }
}

resource "aws_iam_role" "hub" {
  count = local.shared
  name  = "${local.name}-hub"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })

  lifecycle {
    ignore_changes = [name]
  }
}

resource "aws_iam_role_policy" "hub" {
  count = local.shared
  role  = aws_iam_role.hub[0].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = ["eks:DescribeCluster"], Resource = data.aws_eks_cluster.this.arn },
      { Effect = "Allow", Action = ["ec2:DescribeRouteTables", "ec2:DescribeNetworkInterfaces"], Resource = "*" },
      {
        Effect   = "Allow"
        Action   = ["ec2:CreateRoute", "ec2:ReplaceRoute"]
        Resource = formatlist("arn:${local.partition}:ec2:${local.region}:${local.account}:route-table/%s", local.route_tables)
      },
    ]
  })
}

resource "aws_iam_instance_profile" "hub" {
  count = local.shared
  name  = "${local.name}-hub"
  role  = aws_iam_role.hub[0].name

  lifecycle {
    ignore_changes = [name]
  }
}

resource "aws_eks_access_entry" "hub" {
  count             = local.shared
  cluster_name      = var.cluster_name
  principal_arn     = aws_iam_role.hub[0].arn
  kubernetes_groups = ["nodegraft:hubs"]
}

resource "aws_security_group" "hub" {
  count       = local.shared
  name        = "${local.name}-hub"
  description = "nodegraft hubs"
  vpc_id      = local.vpc.vpc_id

  ingress {
    description = "Control, relay and enrolment"
    protocol    = "tcp"
    from_port   = 443
    to_port     = 443
    cidr_blocks = var.hubs.site_cidrs
  }

  ingress {
    description = "The tunnel and STUN"
    protocol    = "udp"
    from_port   = 3478
    to_port     = 3479
    cidr_blocks = var.hubs.site_cidrs
  }

  ingress {
    description = "What the hubs forward"
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = local.networks
  }

  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }

  lifecycle {
    ignore_changes = [name]
  }
}

# EKS itself admits the remote networks to the API server. Where our rules were there first, they may
# be the only ones, and so they stay.
removed {
  from = aws_vpc_security_group_ingress_rule.api_from_overlay

  lifecycle {
    destroy = false
  }
}

resource "aws_vpc_security_group_ingress_rule" "dns_from_overlay" {
  count             = length(local.dns_rules)
  description       = "CoreDNS on the cloud nodes, from the overlay"
  security_group_id = local.vpc.cluster_security_group_id
  ip_protocol       = local.dns_rules[count.index][0]
  from_port         = 53
  to_port           = 53
  cidr_ipv4         = local.dns_rules[count.index][1]
}

resource "aws_vpc_security_group_ingress_rule" "api_from_hubs" {
  count                        = local.shared
  description                  = "The API server, from the hubs"
  security_group_id            = local.vpc.cluster_security_group_id
  ip_protocol                  = "tcp"
  from_port                    = 443
  to_port                      = 443
  referenced_security_group_id = aws_security_group.hub[0].id
}

resource "aws_network_interface" "hub" {
  count             = local.replicas
  subnet_id         = element(var.hubs.subnet_ids, count.index)
  security_groups   = [aws_security_group.hub[0].id]
  source_dest_check = false
}

resource "aws_eip" "hub" {
  count             = local.replicas
  domain            = "vpc"
  network_interface = aws_network_interface.hub[count.index].id
}

module "hub_user_data" {
  count  = local.replicas
  source = "../user-data"
  hub    = true
  binary = var.hubs.binary
  config = yamlencode({
    apiVersion = "nodegraft.io/v1alpha1"
    kind       = "HubConfig"
    spec = merge({
      cluster   = local.cluster
      advertise = "${aws_eip.hub[count.index].public_ip}:443"
      subnets   = [{ cidr = var.hubs.node_cidr, use = "node" }, { cidr = var.hubs.pod_cidr, use = "pod" }]
      gateway = {
        networks             = local.networks
        routeTableIds        = local.route_tables
        enrolmentPassthrough = var.hubs.passthrough
      }
    }, var.hubs.metrics ? { metrics = { listen = "0.0.0.0:9642" } } : {})
  })
}

resource "aws_instance" "hub" {
  count                       = local.replicas
  ami                         = var.hubs.ami
  instance_type               = var.hubs.instance_type
  iam_instance_profile        = aws_iam_instance_profile.hub[0].name
  user_data                   = module.hub_user_data[count.index].user_data
  user_data_replace_on_change = true
  tags                        = { Name = "${local.name}-hub-${count.index + 1}" }

  primary_network_interface {
    network_interface_id = aws_network_interface.hub[count.index].id
  }

  metadata_options {
    http_tokens = "required"
  }

  lifecycle {
    # The interface has this setting, and the instance's default would switch it on again.
    ignore_changes = [source_dest_check]
  }
}
