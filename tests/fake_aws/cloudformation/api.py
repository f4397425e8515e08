"""CloudFormation's endpoint."""

import re
import time
import uuid
from collections.abc import Sequence
from types import MappingProxyType

from fake_aws.cloudformation import engine, events, template
from fake_aws.cloudformation.functions import invalid
from fake_aws.entities import Stack
from fake_aws.iam import Caller
from fake_aws.paging import page
from fake_aws.protocols.modelled import Output
from fake_aws.protocols.query import QueryService
from fake_aws.state import State
from fake_aws.tags import request_tags, resource_tags, tag_list, tags_of
from fake_aws.wire import Refusal

UPDATABLE = ("CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE")
EVENTS_A_PAGE = 100


def find(state: State, region: str, name_or_id: str) -> Stack | None:
    """A deleted stack is found by its ID alone."""
    for each in state.stacks.values():
        named = each.name == name_or_id and each.status != "DELETE_COMPLETE"
        if each.region == region and (named or each.id == name_or_id):
            return each
    return None


def create(
    caller: Caller,
    stack_name: str,
    template_body: str,
    capabilities: Sequence[str] = (),
    tags: Sequence[dict[str, str]] = (),
    on_failure: str = "ROLLBACK",
    client_request_token: str | None = None,
) -> Output:
    resource = caller.arn("cloudformation", f"stack/{stack_name}/*")
    caller.require("cloudformation:CreateStack", resource, request_tags(tags_of(tags)))
    if not re.fullmatch("[a-zA-Z][-a-zA-Z0-9]{0,127}", stack_name):
        raise invalid(
            f"1 validation error detected: Value '{stack_name}' at 'stackName' failed to satisfy "
            "constraint: Member must satisfy regular expression pattern: [a-zA-Z][-a-zA-Z0-9]*"
        )
    body = template.stored(template_body)
    _check_capabilities(template.parse(body), capabilities)
    if existing := find(caller.state, caller.region, stack_name):
        if client_request_token and existing.tokens == [client_request_token]:
            return {"StackId": existing.id}
        raise Refusal("AlreadyExistsException", f"Stack [{stack_name}] already exists")
    stack = Stack(
        id=resource.replace("*", str(uuid.uuid4())),
        name=stack_name,
        region=caller.region,
        status="CREATE_IN_PROGRESS",
        template=body,
        tags=tags_of(tags),
        capabilities=list(capabilities),
        caller=caller.principal.key.id,
        tokens=[client_request_token],
        created=time.time(),
        on_failure=on_failure,
    )
    caller.state.stacks.put(stack.id, stack)
    engine.begin(caller.state, stack.id, stack.status)
    return {"StackId": stack.id}


def update(
    caller: Caller,
    stack_name: str,
    template_body: str,
    capabilities: Sequence[str] = (),
    tags: Sequence[dict[str, str]] | None = None,
    client_request_token: str | None = None,
) -> Output:
    stack = _authorised(caller, "UpdateStack", stack_name)
    if stack is None:
        raise invalid(f"Stack [{stack_name}] does not exist")
    body = template.stored(template_body)
    new, old = template.parse(body), template.parse(stack.template)
    _check_capabilities(new, capabilities)
    if _is_retry(stack, client_request_token, "UPDATE"):
        return {"StackId": stack.id}
    if stack.status not in UPDATABLE:
        raise invalid(f"Stack:{stack.id} is in {stack.status} state and can not be updated.")
    new_tags = stack.tags if tags is None else tags_of(tags)
    if (new, new_tags) == (old, stack.tags):
        raise invalid("No updates are to be performed.")
    for name in new.resources.keys() & old.resources.keys():
        if new.resources[name].type != old.resources[name].type:
            raise invalid(f"Update of resource type is not permitted: [{name}]")
    caller.state.stacks.change(
        stack.id,
        template=body,
        tags=new_tags,
        previous_template=stack.template,
        previous_tags=stack.tags,
        capabilities=list(capabilities),
        caller=caller.principal.key.id,
        tokens=[*stack.tokens, client_request_token],
        updated=time.time(),
    )
    engine.begin(caller.state, stack.id, "UPDATE_IN_PROGRESS")
    return {"StackId": stack.id}


def delete(caller: Caller, stack_name: str, client_request_token: str | None = None) -> None:
    stack = _authorised(caller, "DeleteStack", stack_name)
    if stack is None or stack.status in ("DELETE_IN_PROGRESS", "DELETE_COMPLETE"):
        return
    if _is_retry(stack, client_request_token, "DELETE"):
        return
    if stack.status.startswith("UPDATE") and stack.status.endswith("IN_PROGRESS"):
        raise invalid(f"Stack [{stack.name}] cannot be deleted while in status {stack.status}")
    tokens = [*stack.tokens, client_request_token]
    caller.state.stacks.change(stack.id, caller=caller.principal.key.id, tokens=tokens)
    engine.begin(caller.state, stack.id, "DELETE_IN_PROGRESS")


def describe(caller: Caller, stack_name: str) -> Output:
    stack = _existing(caller, "DescribeStacks", stack_name)
    outputs = [{"OutputKey": key, "OutputValue": value} for key, value in stack.outputs.items()]
    description = {
        "StackId": stack.id,
        "StackName": stack.name,
        "Description": template.parse(stack.template).description,
        "CreationTime": stack.created,
        "LastUpdatedTime": stack.updated,
        "DeletionTime": stack.deleted,
        "StackStatus": stack.status,
        "StackStatusReason": stack.reason,
        "DisableRollback": stack.on_failure == "DO_NOTHING",
        "NotificationARNs": [],
        "Capabilities": stack.capabilities or None,
        "Outputs": outputs or None,
        "Tags": tag_list(stack.tags),
    }
    return {"Stacks": [description]}


def describe_events(caller: Caller, stack_name: str, next_token: str | None = None) -> Output:
    stack = _existing(caller, "DescribeStackEvents", stack_name)
    newest_first = {
        each.id: {
            "StackId": stack.id,
            "StackName": stack.name,
            "EventId": each.id,
            "LogicalResourceId": each.name,
            "PhysicalResourceId": each.physical_id,
            "ResourceType": each.type,
            "Timestamp": each.time,
            "ResourceStatus": each.status,
            "ResourceStatusReason": each.reason,
            "ClientRequestToken": each.token,
        }
        for each in reversed(events.of(caller.state, stack))
    }
    shown, more = page(caller.state, newest_first, next_token, EVENTS_A_PAGE, "ValidationError")
    return {"StackEvents": shown, "NextToken": more}


def get_template(caller: Caller, stack_name: str, template_stage: str | None = None) -> Output:
    stack = _existing(caller, "GetTemplate", stack_name)
    return {"TemplateBody": stack.template, "StagesAvailable": ["Original", "Processed"]}


def _authorised(caller: Caller, action: str, name_or_id: str) -> Stack | None:
    stack = find(caller.state, caller.region, name_or_id)
    resource = stack.id if stack else caller.arn("cloudformation", f"stack/{name_or_id}/*")
    tags = resource_tags("cloudformation", stack.tags if stack else {})
    caller.require(f"cloudformation:{action}", resource, tags)
    return stack


def _existing(caller: Caller, action: str, name_or_id: str) -> Stack:
    if stack := _authorised(caller, action, name_or_id):
        return stack
    if action == "DescribeStackEvents":
        raise invalid(f"Stack [{name_or_id}] does not exist")
    raise invalid(f"Stack with id {name_or_id} does not exist")


def _is_retry(stack: Stack, token: str | None, verb: str) -> bool:
    """Only the latest operation can be repeated with its token."""
    if token is None or token not in stack.tokens:
        return False
    if token == stack.tokens[-1] and stack.status.startswith(verb):
        return True
    raise Refusal("TokenAlreadyExistsException", f"ClientRequestToken {token} already exists")


def _check_capabilities(parsed: template.Template, capabilities: Sequence[str]) -> None:
    has_iam = any(each.type.startswith("AWS::IAM::") for each in parsed.resources.values())
    if has_iam and not {"CAPABILITY_IAM", "CAPABILITY_NAMED_IAM"} & set(capabilities):
        raise Refusal(
            "InsufficientCapabilitiesException", "Requires capabilities : [CAPABILITY_IAM]"
        )


class CloudFormation(QueryService):
    name = "cloudformation"
    handlers = MappingProxyType(
        {
            "CreateStack": create,
            "UpdateStack": update,
            "DeleteStack": delete,
            "DescribeStacks": describe,
            "DescribeStackEvents": describe_events,
            "GetTemplate": get_template,
        }
    )
