"""Tags, as most APIs list them and as policies test them."""

from collections.abc import Iterable, Mapping


def tags_of(listed: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return {each["Key"]: each["Value"] for each in listed}


def tag_list(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def request_tags(tags: Mapping[str, str]) -> dict[str, str | list[str]]:
    keys = {f"aws:RequestTag/{key}": value for key, value in tags.items()}
    return {"aws:TagKeys": list(tags), **keys}


def resource_tags(service: str, tags: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{prefix}:ResourceTag/{key}": value
        for prefix in ("aws", service)
        for key, value in tags.items()
    }
