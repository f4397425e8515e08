"""EKS's endpoint."""

from types import MappingProxyType

from fake_aws.eks import access, addons, clusters, updates
from fake_aws.protocols.json import RestJsonService


class Eks(RestJsonService):
    name = "eks"
    handlers = MappingProxyType(
        {
            "DescribeCluster": clusters.describe,
            "UpdateClusterConfig": updates.start,
            "DescribeUpdate": updates.describe,
            "ListUpdates": updates.list_ids,
            "ListAccessEntries": access.list_principals,
            "CreateAccessEntry": access.create,
            "DescribeAccessEntry": access.describe,
            "UpdateAccessEntry": access.update,
            "DeleteAccessEntry": access.delete,
            "AssociateAccessPolicy": access.associate,
            "DisassociateAccessPolicy": access.disassociate,
            "ListAssociatedAccessPolicies": access.list_policies,
            "ListAddons": addons.list_names,
            "CreateAddon": addons.create,
            "DescribeAddon": addons.describe,
        }
    )
