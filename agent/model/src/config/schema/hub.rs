//! The keys under a `HubConfig`'s `spec`.

use super::key::{Key, Shape};

pub fn spec() -> Vec<Key> {
    let cluster = vec![
        Key::text(
            "name",
            "The EKS cluster's name. It goes with `region`, and `gateway.routeTableIds` needs both",
        ),
        Key::text("region", "The EKS cluster's AWS region"),
        Key::text(
            "kubeconfig",
            "The path of a kubeconfig to authenticate with, instead of the IAM role",
        ),
    ];
    let ports = vec![
        Key::new("tcp", Shape::Number, "Default 443"),
        Key::new("udp", Shape::Number, "Default 3478. STUN also uses the next port"),
    ];
    let listen = Key::text("listen", "`ADDRESS:PORT`, or `off`. Default `127.0.0.1:9642`");
    vec![
        Key::block("cluster", "The cluster that the hub serves", cluster),
        Key::block("listen", "The hub's ports", ports),
        Key::text(
            "advertise",
            "`HOST[:PORT]`, at which nodes reach this hub. Every hub tells it to the nodes. Without it, only the nodes that list this hub connect to it",
        ),
        Key::new("podNetwork", Shape::one_of(["builtin", "external"]), "Default `builtin`")
            .see("cni.md"),
        subnets(),
        pools(),
        security_groups(),
        gateway(),
        Key::text(
            "certificateLifetime",
            "The lifetime of the nodes' and the hub's certificates, at least `30s`. Default `365d`",
        ),
        Key::text("quarantine", "How long a freed address is withheld from reuse. Default `24h`"),
        Key::block("metrics", "The hub's metrics for Prometheus", vec![listen])
            .see("monitoring.md#hubs-and-the-controller"),
    ]
}

fn subnets() -> Key {
    let subnet = Shape::Block(vec![
        Key::text("cidr", "An IPv4 network, apart from the other subnets").required(),
        Key::new("use", Shape::one_of(["node", "pod"]), "Whose addresses it has").required(),
        Key::text("id", "What pools and selectors call it. Default: its CIDR"),
        Key::new(
            "nodePrefix",
            Shape::Number,
            "In a subnet for pods, the prefix length of each node's pod CIDR. Default 24. The bridge has that CIDR's first address, and the self-test its last. \
             A change applies to new nodes, and pod CIDRs of different sizes never overlap",
        ),
        Key::text("zone", "It then serves only the nodes in that zone"),
        Key::new("tags", Shape::words_by_name(), "For the selectors of a node's class"),
    ]);
    Key::new("subnets", Shape::list(subnet), "The overlay's addresses. Subnets are used in order")
        .required()
        .see("pools.md#subnets")
}

fn pools() -> Key {
    let limits = vec![
        Key::text("cpu", "A quantity, such as `512`"),
        Key::text("memory", "A quantity, such as `1000Gi`"),
    ];
    let pool = Shape::Block(vec![
        Key::text("name", "The value of its nodes' label `karpenter.sh/nodepool`").required(),
        Key::block("limits", "Each limit replaces the same limit in the node's file", limits),
        Key::new(
            "subnets",
            Shape::list(Shape::Text),
            "Subnet IDs. They replace the node's selector for their `use`, and are reserved for this pool",
        ),
        Key::new(
            "allow",
            Shape::list(Shape::Text),
            "Groups and role ARNs that may enrol in the pool. Default: every node",
        )
        .see("pools.md#a-label-that-no-node-can-take"),
    ]);
    Key::new("pools", Shape::list(pool), "Rules for pools, which override the nodes' files")
        .see("pools.md#subnets")
}

fn security_groups() -> Key {
    let group = Shape::Block(vec![
        Key::text("id", "Default: its name"),
        Key::text("name", "Default: its ID. One of the two is needed"),
        Key::new("tags", Shape::words_by_name(), "For the selectors of a node's class"),
        Key::new("allow", Shape::allow_rules("from"), "What may come in"),
        Key::new(
            "egress",
            Shape::allow_rules("to"),
            "What may go out of pods. Default: everything",
        ),
    ]);
    Key::new("securityGroups", Shape::list(group), "Named allow lists, for hosts and pods")
        .see("pools.md#security-groups")
}

fn gateway() -> Key {
    let keys = vec![
        Key::new(
            "networks",
            Shape::list(Shape::Text),
            "The CIDRs that nodes may reach through the hub. Link-local addresses are never reachable, \
             and the hub's own address only if it is listed as a `/32`",
        ),
        Key::new("routeTableIds", Shape::list(Shape::Text), "The VPC route tables to maintain"),
        Key::text("networkInterfaceId", "The target of the routes. Default: the instance's first interface"),
        Key::boolean(
            "enrolmentPassthrough",
            "Pass TLS connections whose SNI is the API endpoint's name through to that endpoint. Default `false`",
        )
        .see("eks.md#a-private-endpoint"),
    ];
    Key::block("gateway", "Forwarding between the overlay and the hub's network", keys)
        .see("hub.md#the-gateway")
}
