"""Amazon Linux's AMIs."""

from fake_aws.ec2.lookup import new_id
from fake_aws.entities import Image
from fake_aws.network import Architecture
from fake_aws.state import State


def publish(state: State, region: str, architecture: Architecture) -> Image:
    image = Image(new_id("ami"), architecture, region)
    return state.images.put(image.id, image)


def published(state: State, region: str, architecture: Architecture) -> list[Image]:
    """Oldest first. The first is made when it is first asked for."""
    wanted = (region, architecture)
    found = [each for each in state.images.values() if (each.region, each.architecture) == wanted]
    return found or [publish(state, region, architecture)]
