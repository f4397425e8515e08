//! The messages of containerd's own API, as far as the self-test uses them.

use std::collections::BTreeMap;

pub const GET_IMAGE: &str = "/containerd.services.images.v1.Images/Get";
pub const PREPARE_SNAPSHOT: &str = "/containerd.services.snapshots.v1.Snapshots/Prepare";
pub const REMOVE_SNAPSHOT: &str = "/containerd.services.snapshots.v1.Snapshots/Remove";
pub const CREATE_CONTAINER: &str = "/containerd.services.containers.v1.Containers/Create";
pub const DELETE_CONTAINER: &str = "/containerd.services.containers.v1.Containers/Delete";
pub const CREATE_TASK: &str = "/containerd.services.tasks.v1.Tasks/Create";
pub const START_TASK: &str = "/containerd.services.tasks.v1.Tasks/Start";
pub const KILL_TASK: &str = "/containerd.services.tasks.v1.Tasks/Kill";
pub const WAIT_FOR_TASK: &str = "/containerd.services.tasks.v1.Tasks/Wait";
pub const DELETE_TASK: &str = "/containerd.services.tasks.v1.Tasks/Delete";
pub const DELETE_NAMESPACE: &str = "/containerd.services.namespaces.v1.Namespaces/Delete";

/// Each request that only names its object.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Named {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct GetImageResponse {
    #[prost(message, required, tag = "1")]
    pub image: Image,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Image {
    #[prost(message, required, tag = "3")]
    pub target: Descriptor,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Descriptor {
    #[prost(string, tag = "2")]
    pub digest: String,
}

/// To prepare one, or with the first two fields to remove it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SnapshotRequest {
    #[prost(string, tag = "1")]
    pub snapshotter: String,
    #[prost(string, tag = "2")]
    pub key: String,
    #[prost(string, tag = "3")]
    pub parent: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PrepareSnapshotResponse {
    /// They are passed on unread.
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub mounts: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CreateContainerRequest {
    #[prost(message, required, tag = "1")]
    pub container: Container,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "4")]
    pub runtime: Runtime,
    #[prost(message, required, tag = "5")]
    pub spec: Any,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Runtime {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub options: Any,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Any {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct RuncOptions {
    #[prost(bool, tag = "1")]
    pub no_pivot_root: bool,
    #[prost(bool, tag = "2")]
    pub no_new_keyring: bool,
    #[prost(string, tag = "6")]
    pub binary_name: String,
    #[prost(string, tag = "7")]
    pub root: String,
    #[prost(bool, tag = "9")]
    pub systemd_cgroup: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CreateTaskRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub rootfs: Vec<Vec<u8>>,
    #[prost(string, tag = "5")]
    pub stdout: String,
    #[prost(string, tag = "6")]
    pub stderr: String,
    #[prost(string, tag = "10")]
    pub runtime_path: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct KillRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(uint32, tag = "3")]
    pub signal: u32,
}

/// The process ID after a start, and the exit status after a wait.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Number {
    #[prost(uint32, tag = "1")]
    pub value: u32,
}
