"""Instances, each on one interface that outlives it."""

import base64
import re

from fake_aws.ec2.lookup import find, new_id
from fake_aws.iam import Caller, identities
from fake_aws.network import Ec2Instance
from fake_aws.protocols.model import load
from fake_aws.wire import Refusal

MOST_USER_DATA_BYTES = 16384
GRAVITON = re.compile(r"a1\.|[a-z]+\d+g")


def run(
    caller: Caller,
    image_id: str,
    instance_type: str,
    interface_id: str,
    role_name: str | None,
    user_data: str,
    source_dest_check: bool,
    tags: dict[str, str],
) -> Ec2Instance:
    state = caller.state
    image = find(caller, state.images, "ami", image_id)
    _check_type(instance_type, image.architecture)
    if find(caller, state.interfaces, "eni", interface_id).instance:
        raise Refusal("InvalidNetworkInterface.InUse", f"Interface: [{interface_id}] in use.")
    # An instance whose role does not trust EC2 starts all the same, and gets no credentials.
    role = state.roles.get(role_name or "")
    instance = Ec2Instance(
        id=new_id("i"),
        interface=interface_id,
        role=role.name if role and identities.trusts(role, "ec2", caller.region) else None,
        image=image.id,
        architecture=image.architecture,
        user_data=_decoded(user_data),
        type=instance_type,
        tags=tags,
        region=caller.region,
    )
    state.ec2_instances.put(instance.id, instance)
    state.interfaces.change(interface_id, instance=instance.id, source_dest_check=source_dest_check)
    state.tell_router()
    return instance


def restart(caller: Caller, instance_id: str, instance_type: str, user_data: str) -> None:
    """Stop it, change what can change only then, and start it."""
    state = caller.state
    instance = find(caller, state.ec2_instances, "i", instance_id)
    _check_type(instance_type, instance.architecture)
    text = _decoded(user_data)
    state.ec2_instances.change(instance_id, state="stopped")
    state.tell_router()
    state.ec2_instances.change(instance_id, state="running", type=instance_type, user_data=text)
    state.tell_router()


def terminate(caller: Caller, instance_id: str) -> None:
    state = caller.state
    instance = find(caller, state.ec2_instances, "i", instance_id)
    state.ec2_instances.discard(instance_id)
    state.interfaces.change(instance.interface, instance="")
    state.tell_router()


def _check_type(instance_type: str, architecture: str) -> None:
    if instance_type not in load("ec2").shape({"shape": "InstanceType"})["enum"]:
        raise Refusal("InvalidParameterValue", f"Invalid value '{instance_type}' for InstanceType.")
    needed = "arm64" if GRAVITON.match(instance_type) else "x86_64"
    if needed != architecture:
        raise Refusal(
            "InvalidParameterValue",
            f"The architecture '{needed}' of the specified instance type does not match the "
            f"architecture '{architecture}' of the specified AMI.",
        )


def _decoded(user_data: str) -> str:
    try:
        content = base64.b64decode(user_data, validate=True)
        text = content.decode()
    except ValueError:
        raise Refusal("InvalidUserData.Malformed", "User data must be text, in BASE64.") from None
    if len(content) > MOST_USER_DATA_BYTES:
        message = f"User data is limited to {MOST_USER_DATA_BYTES} bytes"
        raise Refusal("InvalidParameterValue", message)
    return text
