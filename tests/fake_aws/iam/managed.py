"""AWS's managed policies, cut down to the calls that the fake serves."""

from fake_aws.entities import Role, User
from fake_aws.iam.policy import Document, allowing

PULL = ["ecr:GetAuthorizationToken", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
POLICIES = {
    "AdministratorAccess": allowing(["*"]),
    "AmazonEC2ContainerRegistryPullOnly": allowing(PULL),
    "AmazonEC2ContainerRegistryReadOnly": allowing(PULL),
    "AmazonSSMManagedInstanceCore": allowing(["ssm:GetParameter", "ssm:UpdateInstanceInformation"]),
}


def exists(arn: str, partition: str) -> bool:
    return arn in [f"arn:{partition}:iam::aws:policy/{name}" for name in POLICIES]


def documents(identity: Role | User) -> list[Document]:
    """The inline and the managed ones."""
    attached = identity.managed if isinstance(identity, Role) else []
    return [*identity.policies.values(), *(POLICIES[arn.rpartition("/")[2]] for arn in attached)]
