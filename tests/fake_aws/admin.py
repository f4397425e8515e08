"""The server's side of the control socket: one method for each of `control.Control`'s."""

import time
import uuid
from typing import Any

from fake_aws import control, iam, network, pki, policy, ssm
from fake_aws.faults import Fault, Faults
from fake_aws.names import WORLD, global_arn
from fake_aws.records import decode
from fake_aws.rolesanywhere import resource_arn
from fake_aws.state import (
    AccessKey,
    AddressPool,
    Clock,
    Cluster,
    IssuedCertificate,
    Profile,
    Role,
    State,
    TrustAnchor,
    User,
    cluster_arn,
)


class Admin:
    def __init__(self, state: State, faults: Faults, port: int) -> None:
        self._state = state
        self._faults = faults
        self._port = port

    def __call__(self, method: str, arguments: dict[str, Any]) -> object:
        if method == "wait_for_fault":
            # The awaited call needs the state's lock.
            self.wait_for_fault(**arguments)
            return None
        if "region" in arguments and arguments["region"] not in WORLD:
            raise ValueError(f"the region must be one of {', '.join(WORLD)}")
        with self._state.lock:
            return getattr(self, method)(**arguments)

    def port(self) -> int:
        return self._port

    def put_role(
        self,
        name: str,
        region: str,
        actions: list[str],
        policies: list[Any] | None,
        **settings: Any,
    ) -> str:
        old = self._state.find_role(name)
        partition = WORLD[region].partition
        if old and old.partition != partition:
            raise ValueError(f"{old.arn} has that name already")
        role = Role(
            name=name.rpartition("/")[2],
            arn=global_arn("iam", partition, f"role/{name}"),
            partition=partition,
            id=old.id if old else iam.unique_id("AROA", 21),
            policies={"actions": policy.allowing(actions)}
            if policies is None
            else _named(policies),
            **settings,
        )
        return self._state.roles.put(role.name, role).arn

    def admin_credentials(self, region: str) -> control.Credentials:
        return self.user_credentials(iam.ADMIN, region)

    def put_user(self, name: str, policies: list[Any], region: str) -> str:
        return iam.put_user(self._state, name, region, _named(policies)).arn

    def user_credentials(self, name: str, region: str) -> control.Credentials:
        user = iam.find_user(self._state, name, region)
        if user is None:
            raise KeyError(name)
        return _credentials(iam.user_key(self._state, user))

    def role_credentials(self, role: str, session: str, seconds: float) -> control.Credentials:
        expires = time.time() + seconds
        return _credentials(
            iam.assume_role(self._state, self._role(role), session, expires, "").key
        )

    def put_cluster(self, name: str, region: str, **settings: Any) -> None:
        old = self._state.clusters.get(cluster_arn(region, name))
        cluster = Cluster(
            name=name,
            region=region,
            created=old.created if old else time.time(),
            access=old.access if old else {},
            **settings,
        )
        self._state.clusters.put(cluster.arn, cluster)

    def change_cluster(self, name: str, region: str, **changes: Any) -> None:
        self._state.clusters.change(cluster_arn(region, name), **changes)
        if "addons" in changes:
            self._state.tell_router()

    def cluster(self, name: str, region: str) -> Cluster:
        return self._state.clusters[cluster_arn(region, name)]

    def add_access_entry(
        self,
        cluster: str,
        role: str,
        kind: str,
        groups: list[str],
        administrator: bool,
        region: str,
    ) -> None:
        if kind != "STANDARD" and (kind != "HYBRID_LINUX" or groups or administrator):
            raise ValueError("an entry is STANDARD, or HYBRID_LINUX without groups")
        arn = cluster_arn(region, cluster)
        entry = {
            self._identity(role, region).arn: {
                "kind": kind,
                "groups": groups,
                "administrator": administrator,
            }
        }
        self._state.clusters.change(arn, access=self._state.clusters[arn].access | entry)

    def remove_access_entry(self, cluster: str, role: str, region: str) -> None:
        arn = cluster_arn(region, cluster)
        access = dict(self._state.clusters[arn].access)
        del access[self._identity(role, region).arn]
        self._state.clusters.change(arn, access=access)

    def create_activation(
        self, role: str, region: str, limit: int, expires_in: float, session_seconds: float
    ) -> control.Activation:
        expires = time.time() + expires_in
        made = ssm.activate(self._state, self._role(role), region, limit, expires, session_seconds)
        return self.activation(made.id)

    def activation(self, activation_id: str) -> control.Activation:
        found = self._state.activations[activation_id]
        registrations = len(self._state.instances_of(found.id))
        return control.Activation(found.id, found.code, found.region, registrations)

    def instance(self, instance_id: str) -> control.Instance:
        found = self._state.instances[instance_id]
        return control.Instance(
            id=found.id,
            activation_id=found.activation_id,
            fingerprint=found.fingerprint,
            public_key=found.public_key,
            key_rotations=found.key_rotations,
            heartbeats=found.heartbeats,
            information=found.information,
            registered=found.registered,
        )

    def instances(self, activation_id: str) -> list[control.Instance]:
        activation = self._state.activations[activation_id]
        return [self.instance(each.id) for each in self._state.instances_of(activation.id)]

    def request_key_rotation(self, instance_id: str) -> None:
        self._state.instances.change(instance_id, must_rotate=True)

    def deregister_instance(self, instance_id: str) -> None:
        self._state.instances.change(instance_id, registered=False)

    def create_trust_anchor(self, region: str) -> str:
        anchor_id = uuid.uuid4()
        root = pki.issue(None, f"Root {anchor_id}", is_ca=True)
        arn = resource_arn(region, "trust-anchor", anchor_id)
        self._state.anchors.put(arn, TrustAnchor(region, root.certificate_pem(), root.key_pem()))
        return arn

    def create_profile(self, roles: list[str], region: str, **settings: Any) -> str:
        arn = resource_arn(region, "profile", uuid.uuid4())
        role_arns = [self._role(role).arn for role in roles]
        self._state.profiles.put(arn, Profile(region, role_arns, **settings))
        return arn

    def issue_certificate(
        self,
        anchor_arn: str,
        common_name: str,
        key_format: control.KeyFormat,
        intermediates: int,
        session_seconds: float | None,
        **settings: Any,
    ) -> control.Certificate:
        anchor = self._state.anchors[anchor_arn]
        issuer = pki.Identity.from_pem(anchor.certificate_pem, anchor.key_pem)
        chain = ""
        for depth in range(intermediates):
            issuer = pki.issue(issuer, f"Intermediate {depth + 1}", is_ca=True)
            chain = issuer.certificate_pem() + chain
        leaf = pki.issue(issuer, common_name, **settings)
        serial = leaf.certificate.serial_number
        key_pem = leaf.key_pem(key_format)
        self._state.certificates.put(str(serial), IssuedCertificate(session_seconds))
        return control.Certificate(serial, leaf.certificate_pem(), chain, key_pem)

    def revoke_certificate(self, serial: int) -> None:
        self._state.certificates.change(str(serial), revoked=True)

    def put_vpc(self, **members: Any) -> None:
        self._state.vpcs.put(members["id"], network.Vpc(**members))

    def put_subnet(self, **members: Any) -> None:
        self._state.subnets.put(members["id"], network.Subnet(**members))
        self._state.tell_router()

    def put_security_group(self, **members: Any) -> None:
        for rule in (*members["ingress"], *members["egress"]):
            rule["id"] = rule["id"] or f"sgr-0{uuid.uuid4().hex[:16]}"
        self._state.groups.put(members["id"], decode(network.SecurityGroup, members))
        self._state.tell_router()

    def set_address_pool(self, addresses: list[str], region: str) -> None:
        self._state.address_pools.put(region, AddressPool(addresses))

    def network(self) -> network.Snapshot:
        return self._state.snapshot()

    def put_route_table(self, **members: Any) -> None:
        self._state.route_tables.put(members["id"], network.RouteTable(**members))
        self._state.tell_router()

    def routes(self, table: str) -> dict[str, str]:
        return self._state.route_tables[table].routes

    def set_route(self, table: str, destination: str, target: str | None) -> None:
        self._state.set_route(table, destination, target)

    def put_interface(self, **members: Any) -> None:
        self._state.interfaces.put(members["id"], network.Interface(**members))
        self._state.tell_router()

    def set_source_dest_check(self, interface: str, on: bool) -> None:
        self._state.set_source_dest_check(interface, on)

    def put_bucket(self, **members: Any) -> None:
        self._state.buckets.put(members["name"], control.Bucket(**members))

    def put_object(self, bucket: str, key: str, text: str) -> None:
        self._state.put_object(bucket, key, text.encode())

    def objects(self, bucket: str) -> dict[str, control.StoredObject]:
        prefix = f"{self._state.buckets[bucket].name}/"
        everything = self._state.objects.items()
        return {at.removeprefix(prefix): each for at, each in everything if at.startswith(prefix)}

    def set_clock_skew(self, client: str, seconds: float) -> None:
        self._state.clocks.put(client, Clock(seconds))

    def calls(self, operation: str | None, client: str | None, since: float) -> list[control.Call]:
        return [
            call
            for call in self._state.calls.values()
            if operation in (None, call.operation)
            and client in (None, call.client)
            and call.time >= since
        ]

    def issued_secrets(self, client: str) -> dict[str, list[str]]:
        keys = {key.id: key for key in self._state.access_keys.values() if key.client == client}
        logins = self._state.logins.items()
        return {
            "secret key": [key.secret for key in keys.values()],
            "session token": [key.token for key in keys.values() if key.token],
            "ECR password": [password for password, login in logins if login.access_key_id in keys],
        }

    def add_fault(
        self, operation: str, mode: control.FaultMode, client: str | None, times: int | None
    ) -> int:
        return self._faults.add(Fault(operation, mode, client, times))

    def wait_for_fault(self, fault: int, hits: int, timeout: float) -> None:
        self._faults.wait(fault, hits, timeout)

    def faults_for_all(self) -> list[str]:
        return self._faults.for_all_clients()

    def remove_fault(self, fault: int) -> None:
        self._faults.remove(fault)

    def _identity(self, name_or_arn: str, region: str) -> Role | User:
        user = iam.find_user(self._state, name_or_arn.rpartition(":user/")[2], region)
        return user or self._role(name_or_arn)

    def _role(self, name_or_arn: str) -> Role:
        role = self._state.find_role(name_or_arn)
        if role is None:
            raise KeyError(name_or_arn)
        return role


def _named(documents: list[Any]) -> dict[str, Any]:
    for each in documents:
        policy.check(each)
    return {f"policy-{index}": each for index, each in enumerate(documents)}


def _credentials(key: AccessKey) -> control.Credentials:
    return control.Credentials(key.id, key.secret, key.token)
