"""IAM's policy language: which documents are well formed, and what they decide."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

type Document = Mapping[str, Any]
type Context = Mapping[str, str | Sequence[str]]
"""The condition keys of a request."""
type Decision = Literal["allowed", "explicitDeny", "implicitDeny"]

VERSION = "2012-10-17"
ELEMENTS = {"Sid", "Effect", "Action", "NotAction", "Resource", "NotResource", "Condition"}
OPERATOR = re.compile(
    "(?:(?P<set>ForAllValues|ForAnyValue):)?"
    "(?P<test>(?:String|Arn)(?P<negated>Not)?(?P<match>Equals|Like)|Bool|Null)"
    "(?P<optional>IfExists)?"
)


def allowing(actions: Sequence[str]) -> Document:
    statement = {"Effect": "Allow", "Action": list(actions), "Resource": "*"}
    return {"Version": VERSION, "Statement": [statement]}


def check(document: object, *, trust: bool = False) -> None:
    """Raise a `ValueError` for what IAM would refuse, or this module could not evaluate."""
    if not isinstance(document, dict) or not document.keys() <= {"Version", "Id", "Statement"}:
        raise ValueError("Syntax errors in policy.")
    if document.get("Version", VERSION) not in (VERSION, "2008-10-17"):
        raise ValueError("The policy must contain a valid version string")
    if not document.get("Statement"):
        raise ValueError("Syntax errors in policy.")
    for statement in _each(document["Statement"]):
        _check_statement(statement, trust)


def _check_statement(statement: object, trust: bool) -> None:
    elements = ELEMENTS - {"Resource", "NotResource"} | {"Principal"} if trust else ELEMENTS
    if not isinstance(statement, dict) or statement.get("Effect") not in ("Allow", "Deny"):
        raise ValueError("Syntax errors in policy.")
    if prohibited := statement.keys() - elements:
        raise ValueError(f"Has prohibited field {min(prohibited)}")
    if not (actions := _either(statement, "Action")):
        raise ValueError("Policy statement must contain actions.")
    if not all(re.fullmatch(r"\*|[\w-]+:[\w*?]+", str(each)) for each in actions):
        raise ValueError("Actions/Conditions must be prefaced by a vendor, e.g., iam, sdb, ec2.")
    if trust and not statement.get("Principal"):
        raise ValueError("Missing required field Principal")
    if not trust and not _either(statement, "Resource"):
        raise ValueError("Policy statement must contain resources.")
    for each in _either(statement, "Resource"):
        if not re.fullmatch(r"\*|arn(:[^:]*){4}:.+", str(each)):
            raise ValueError(f'Resource {each} must be in ARN format or "*".')
    for operator in statement.get("Condition", {}):
        if not OPERATOR.fullmatch(operator):
            raise ValueError(f"The fake knows no condition operator {operator}")


def decide(documents: Iterable[Document], action: str, resource: str, context: Context) -> Decision:
    def covers(statement: Document) -> bool:
        return _lists(statement, "Resource", lambda pattern: _like(resource, pattern))

    return _decide(documents, action, context, covers)


def missing_keys(documents: Iterable[Document], action: str, context: Context) -> list[str]:
    """The condition keys that the statements about an action test, and the context lacks."""
    tested = {
        key
        for statement in _about(documents, action)
        for tests in statement.get("Condition", {}).values()
        for key in tests
    }
    return sorted(key for key in tested if key.lower() not in map(str.lower, context))


def trusts(document: Document, service: str, context: Context) -> bool:
    """Whether a trust policy lets a service, such as `ssm.amazonaws.com`, assume its role."""

    def covers(statement: Document) -> bool:
        principal = statement["Principal"]
        return isinstance(principal, dict) and service in _each(principal.get("Service", []))

    return _decide([document], "sts:AssumeRole", context, covers) == "allowed"


def _decide(
    documents: Iterable[Document], action: str, context: Context, covers: Callable[[Document], bool]
) -> Decision:
    keys = {key.lower(): _each(values) for key, values in context.items()}
    effects = {
        statement["Effect"]
        for statement in _about(documents, action)
        if covers(statement)
        and all(
            _holds(operator, _each(wanted), keys.get(key.lower(), []))
            for operator, tests in statement.get("Condition", {}).items()
            for key, wanted in tests.items()
        )
    }
    if "Deny" in effects:
        return "explicitDeny"
    return "allowed" if effects else "implicitDeny"


def _about(documents: Iterable[Document], action: str) -> list[Document]:
    return [
        statement
        for document in documents
        for statement in _each(document["Statement"])
        if _lists(statement, "Action", lambda pattern: _like(action.lower(), pattern.lower()))
    ]


def _holds(operator: str, wanted: list[Any], given: list[str]) -> bool:
    parts = OPERATOR.fullmatch(operator)
    assert parts, "the document was checked"
    if parts["test"] in ("Bool", "Null"):
        wanted = [str(each).lower() for each in wanted]
    if parts["test"] == "Null":
        return str(not given).lower() in wanted
    if not given:
        negated = parts["negated"] and parts["set"] is None
        return bool(parts["optional"] or parts["set"] == "ForAllValues" or negated)
    wild = parts["match"] == "Like" or parts["test"].startswith("Arn")
    results = [
        any(_like(value, each) if wild else value == each for each in wanted)
        != bool(parts["negated"])
        for value in given
    ]
    return all(results) if parts["set"] == "ForAllValues" else any(results)


def _lists(statement: Document, element: str, matches: Callable[[str], bool]) -> bool:
    return any(map(matches, _either(statement, element))) == (element in statement)


def _either(statement: Document, element: str) -> list[Any]:
    return _each(statement.get(element, statement.get(f"Not{element}", [])))


def _each(one_or_many: Any) -> list[Any]:
    return list(one_or_many) if isinstance(one_or_many, list | tuple) else [one_or_many]


def _like(text: str, pattern: str) -> bool:
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, text, re.DOTALL) is not None
