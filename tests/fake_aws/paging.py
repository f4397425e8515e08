"""Lists that are served a page at a time."""

import base64
from collections.abc import Mapping

from fake_aws.state import State
from fake_aws.wire import Refusal


def page[T](
    state: State, items: Mapping[str, T], token: str | None, size: int, code: str
) -> tuple[list[T], str | None]:
    """The page at `token`, and the next one's token. `code` is the error for a bad token."""
    # With the `+`, `/` and `=` that careless encoders get wrong.
    tokens = [f"+/{base64.b64encode(key.encode()).decode()}=" for key in items]
    if token is not None and token not in tokens:
        raise Refusal(code, "The pagination token is not valid")
    start = tokens.index(token) if token else 0
    end = start + min(size, state.settings.page_size or size)
    return list(items.values())[start:end], tokens[end] if end < len(tokens) else None
