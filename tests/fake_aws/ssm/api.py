"""Systems Manager's endpoint, which serves the public API and the SSM agent's private one."""

from types import MappingProxyType

from fake_aws.protocols.json import JsonRpcService
from fake_aws.ssm import activations, agent, instances, parameters
from fake_aws.wire import Input, Reply, Request


class Ssm(JsonRpcService):
    name = "ssm"
    handlers = MappingProxyType(
        {
            "CreateActivation": activations.create,
            "DescribeActivations": activations.describe,
            "DeleteActivation": activations.delete,
            "DescribeInstanceInformation": instances.describe,
            "DeregisterManagedInstance": instances.deregister,
            "GetParameter": parameters.get,
        }
    )

    def operation(self, request: Request) -> str:
        name = self.target(request)
        return name if name in agent.CALLS else super().operation(request)

    def answer(self, request: Request, operation: str) -> Reply:
        if operation not in agent.CALLS:
            return super().answer(request, operation)
        output = agent.CALLS[operation](self.state, request, Input(request.body))
        return self.write(request, operation, output)
