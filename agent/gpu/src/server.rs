//! Answers kubelet's calls on one connection.

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use futures::{Stream, StreamExt, stream};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::api::*;
use crate::cdi;
use crate::inventory::{Gpu, Inventory};
use crate::state::SharedInventory;
use crate::topology::{self, Placed};

/// What becomes of kubelet's stream of devices.
pub enum StreamEvent {
    Begun,
    Ended,
}

pub type StreamEvents = mpsc::UnboundedSender<StreamEvent>;

pub async fn serve(connection: UnixStream, state: SharedInventory, events: StreamEvents) {
    let service = hyper::service::service_fn(move |request| {
        let state = state.clone();
        let events = events.clone();
        async move { Ok::<_, Infallible>(answer(request, state, events).await) }
    });
    let server = http2::Builder::new(TokioExecutor::new());
    if let Err(error) = server.serve_connection(TokioIo::new(connection), service).await {
        log::debug!("a connection has ended: {error}");
    }
}

async fn answer(
    request: http::Request<Incoming>,
    state: SharedInventory,
    events: StreamEvents,
) -> http::Response<tonic::body::Body> {
    match request.uri().path() {
        "/v1beta1.DevicePlugin/GetDevicePluginOptions" => {
            let options = service_fn(|_: Request<()>| async { Ok(Response::new(OPTIONS)) });
            Grpc::new(ProstCodec::default()).unary(options, request).await
        }
        "/v1beta1.DevicePlugin/ListAndWatch" => {
            let list = service_fn(move |_: Request<()>| {
                std::future::ready(Ok(Response::new(list_and_watch(&state, events.clone()))))
            });
            Grpc::new(ProstCodec::default()).server_streaming(list, request).await
        }
        "/v1beta1.DevicePlugin/GetPreferredAllocation" => {
            let prefer = service_fn(move |request: Request<PreferredAllocationRequest>| {
                std::future::ready(Ok(Response::new(prefer(&state.snapshot(), request.get_ref()))))
            });
            Grpc::new(ProstCodec::default()).unary(prefer, request).await
        }
        "/v1beta1.DevicePlugin/Allocate" => {
            let allocate = service_fn(move |request: Request<AllocateRequest>| {
                std::future::ready(
                    allocate(&state.snapshot(), request.get_ref()).map(Response::new),
                )
            });
            Grpc::new(ProstCodec::default()).unary(allocate, request).await
        }
        other => Status::unimplemented(other).into_http(),
    }
}

/// Reports the end of the stream that owns it.
struct StreamGuard(StreamEvents);

impl Drop for StreamGuard {
    fn drop(&mut self) {
        let _ = self.0.send(StreamEvent::Ended);
    }
}

fn list_and_watch(
    state: &SharedInventory,
    events: StreamEvents,
) -> impl Stream<Item = Result<ListAndWatchResponse, Status>> + use<> {
    let mut changes = state.subscribe();
    changes.mark_changed();
    let _ = events.send(StreamEvent::Begun);
    let inventories =
        stream::unfold((changes, StreamGuard(events)), |(mut changes, guard)| async {
            changes.changed().await.ok()?;
            let inventory = changes.borrow_and_update().clone();
            Some((inventory, (changes, guard)))
        });
    inventories.map(|inventory| {
        let devices = inventory.gpus.iter().map(|gpu| device(&inventory, gpu)).collect();
        Ok(ListAndWatchResponse { devices })
    })
}

fn device(inventory: &Inventory, gpu: &Gpu) -> Device {
    let node = std::fs::read_to_string(in_sysfs(gpu).join("numa_node"));
    let node = node.ok().and_then(|text| text.trim().parse().ok()).filter(|&id: &i64| id >= 0);
    Device {
        id: gpu.uuid.clone(),
        health: if inventory.is_usable(gpu) { "Healthy" } else { "Unhealthy" }.into(),
        topology: node.map(|id| TopologyInfo { nodes: vec![NumaNode { id }] }),
    }
}

fn prefer(
    inventory: &Inventory,
    request: &PreferredAllocationRequest,
) -> PreferredAllocationResponse {
    let container = |wanted: &ContainerPreferredAllocationRequest| {
        let free = inventory.gpus.iter().filter(|gpu| wanted.available.contains(&gpu.uuid));
        let placed = free
            .map(|gpu| Placed { gpu, pci_path: in_sysfs(gpu).canonicalize().unwrap_or_default() });
        let size = wanted.size.try_into().unwrap_or_default();
        let ids = topology::preferred(&Vec::from_iter(placed), &wanted.must_include, size);
        ContainerPreferredAllocationResponse { ids }
    };
    PreferredAllocationResponse { containers: request.containers.iter().map(container).collect() }
}

fn in_sysfs(gpu: &Gpu) -> PathBuf {
    Path::new("/sys/bus/pci/devices").join(&gpu.address)
}

fn allocate(inventory: &Inventory, request: &AllocateRequest) -> Result<AllocateResponse, Status> {
    let device = |id: &String| {
        if !inventory.gpus.iter().any(|gpu| gpu.uuid == *id && inventory.is_usable(gpu)) {
            return Err(Status::failed_precondition(format!("the GPU {id} is not in service")));
        }
        Ok(CdiDevice { name: cdi::name(id) })
    };
    let container = |wanted: &ContainerAllocateRequest| {
        Ok(ContainerAllocateResponse {
            // CUDA images set it to "all", by which NVIDIA's runtime would add the other GPUs.
            envs: [("NVIDIA_VISIBLE_DEVICES".into(), "void".into())].into(),
            cdi_devices: wanted.ids.iter().map(device).collect::<Result<_, _>>()?,
        })
    };
    let containers = request.containers.iter().map(container).collect::<Result<_, Status>>()?;
    Ok(AllocateResponse { containers })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::Fault;

    #[test]
    fn a_gpu_that_has_just_failed_is_not_handed_out() {
        let gpu = |uuid: &str, fault| Gpu { uuid: uuid.into(), fault, ..Gpu::default() };
        let gpus = vec![gpu("good", None), gpu("bad", Some(Fault::Lost))];
        let inventory = Inventory { gpus, ..Inventory::default() };
        let ask = |id: &str| {
            let containers = vec![ContainerAllocateRequest { ids: vec![id.into()] }];
            allocate(&inventory, &AllocateRequest { containers })
        };
        assert_eq!(ask("good").unwrap().containers[0].cdi_devices[0].name, "nodegraft.io/gpu=good");
        assert!(ask("bad").is_err() && ask("unknown").is_err());
    }
}
