"""The client of the control socket, through which tests set up and observe the fake.

This package needs only the standard library.
"""

from fake_aws.control.activations import Activations
from fake_aws.control.buckets import Buckets
from fake_aws.control.certificates import Certificates
from fake_aws.control.clusters import Clusters
from fake_aws.control.connection import ControlError
from fake_aws.control.identities import Identities
from fake_aws.control.records import (
    NODE_ACTIONS,
    Acls,
    Activation,
    Bucket,
    Call,
    Certificate,
    Credentials,
    Delays,
    FaultMode,
    Instance,
    KeyFormat,
    KeyType,
    Stack,
    StackEvent,
    StoredObject,
)
from fake_aws.control.stacks import Stacks
from fake_aws.control.traffic import Traffic
from fake_aws.control.vpc import Network

__all__ = [
    "NODE_ACTIONS",
    "Acls",
    "Activation",
    "Bucket",
    "Call",
    "Certificate",
    "Control",
    "ControlError",
    "Credentials",
    "Delays",
    "FaultMode",
    "Instance",
    "KeyFormat",
    "KeyType",
    "Stack",
    "StackEvent",
    "StoredObject",
]


class Control(Identities, Clusters, Activations, Certificates, Network, Buckets, Stacks, Traffic):
    """Each base class documents its methods."""
