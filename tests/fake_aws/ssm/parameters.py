"""The public parameters that name the newest Amazon Linux AMIs."""

import time
from typing import get_args

from fake_aws.ec2 import images
from fake_aws.iam import Caller
from fake_aws.network import Architecture
from fake_aws.protocols.modelled import Output
from fake_aws.wire import Refusal

ARCHITECTURES: dict[str, Architecture] = {
    f"/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-{each}": each
    for each in get_args(Architecture)
}


def get(caller: Caller, name: str, with_decryption: bool = False) -> Output:
    arn = f"arn:{caller.partition}:ssm:{caller.region}::parameter{name}"
    caller.require("ssm:GetParameter", arn)
    if name not in ARCHITECTURES:
        raise Refusal("ParameterNotFound")
    published = images.published(caller.state, caller.region, ARCHITECTURES[name])
    parameter = {
        "ARN": arn,
        "Name": name,
        "Type": "String",
        "DataType": "text",
        "Value": published[-1].id,
        "Version": len(published),
        "LastModifiedDate": round(time.time() + caller.skew, 3),
    }
    return {"Parameter": parameter}
