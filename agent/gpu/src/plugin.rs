//! Keeps the plugin registered with kubelet, unless another one serves the GPUs.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep, timeout};
use tonic::transport::Endpoint;

use crate::api::{OPTIONS, RegisterRequest};
use crate::inventory::Plugin;
use crate::server::{self, StreamEvent};
use crate::state::SharedInventory;

/// kubelet has these here whatever its root directory is.
const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";
const KUBELET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";
const OWN_NAME: &str = "nodegraft-gpu.sock";

/// A kubelet that starts admits its pods moments after it opens its socket.
const CONNECT_INTERVAL: Duration = Duration::from_millis(20);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);
/// Another plugin that is gone for less than this is only restarting.
const RESTART_GRACE: Duration = Duration::from_secs(20);

pub async fn run(state: &SharedInventory) {
    let _ = state.subscribe().wait_for(|inventory| !inventory.gpus.is_empty()).await;
    let set = |plugin| state.update(|inventory| inventory.plugin = plugin);
    loop {
        let has_served = state.snapshot().plugin == Plugin::Serving;
        if let Some(name) = competing_plugin().await {
            log::warn!("yielding to the plugin at {name}");
            set(Plugin::Yielded(name));
            if has_served {
                have_others_register_again().await;
            }
            wait_until_alone().await;
        }
        set(Plugin::Waiting);
        if UnixStream::connect(KUBELET).await.is_err() {
            sleep(CONNECT_INTERVAL).await;
            continue;
        }
        let socket = Path::new(DIRECTORY).join(OWN_NAME);
        let outcome = serve(state, &socket).await;
        let _ = fs::remove_file(&socket);
        if let Err(error) = outcome {
            log::warn!("cannot register with kubelet: {error}");
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Serves until kubelet disconnects or another plugin appears. Its connections end with it.
async fn serve(state: &SharedInventory, socket: &Path) -> Result<(), Box<dyn Error>> {
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    let (events, mut received) = mpsc::unbounded_channel();
    let accept = async {
        let mut connections = JoinSet::new();
        loop {
            let (connection, _) = listener.accept().await?;
            while connections.try_join_next().is_some() {}
            connections.spawn(server::serve(connection, state.clone(), events.clone()));
        }
    };
    let registration = async {
        timeout(REGISTRATION_TIMEOUT, register()).await??;
        timeout(REGISTRATION_TIMEOUT, received.recv()).await?;
        state.update(|inventory| inventory.plugin = Plugin::Serving);
        log::info!("registered with kubelet");
        let mut ticks = interval(POLL_INTERVAL);
        loop {
            tokio::select! {
                Some(StreamEvent::Ended) = received.recv() => return Ok(()),
                _ = ticks.tick() => if competing_plugin().await.is_some() {
                    return Ok(());
                },
            }
        }
    };
    tokio::select! {
        failed = accept => failed,
        ended = registration => ended,
    }
}

async fn register() -> Result<(), Box<dyn Error>> {
    let dial =
        tower::service_fn(|_| async { UnixStream::connect(KUBELET).await.map(TokioIo::new) });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(dial).await?;
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await?;
    let request = tonic::Request::new(RegisterRequest {
        version: "v1beta1".into(),
        endpoint: OWN_NAME.into(),
        resource_name: "nvidia.com/gpu".into(),
        options: Some(OPTIONS),
    });
    let method = http::uri::PathAndQuery::from_static("/v1beta1.Registration/Register");
    client.unary::<_, (), _>(request, method, tonic_prost::ProstCodec::default()).await?;
    Ok(())
}

/// The API cannot ask a plugin for its resource, so this goes by the names that the plugins for
/// `nvidia.com/gpu` give their sockets.
fn is_competing_socket(name: &str) -> bool {
    let name = name.to_lowercase().replace('-', "");
    name == "nvidia.sock" || name.starts_with("nvidiagpu")
}

async fn competing_plugin() -> Option<String> {
    for entry in fs::read_dir(DIRECTORY).ok()?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if is_competing_socket(&name) && UnixStream::connect(entry.path()).await.is_ok() {
            return Some(name);
        }
    }
    None
}

async fn wait_until_alone() {
    let mut seen = Instant::now();
    while seen.elapsed() < RESTART_GRACE {
        sleep(POLL_INTERVAL).await;
        if competing_plugin().await.is_some() {
            seen = Instant::now();
        }
    }
}

/// When our stream ends, kubelet drops whichever plugin has the resource by then, and that is the
/// other one. Plugins register again when kubelet's socket appears, so it is made to appear.
async fn have_others_register_again() {
    sleep(POLL_INTERVAL).await;
    let moved = format!("{KUBELET}.away");
    if let Err(error) = fs::rename(KUBELET, &moved).and_then(|()| fs::rename(&moved, KUBELET)) {
        log::warn!(
            "the other plugin may need a restart of kubelet: cannot move {KUBELET}: {error}"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plugins_for_other_resources_do_not_compete() {
        for name in ["nvidia-gpu.sock", "nvidia.sock", "nvidiaGPU-1700000000.sock"] {
            assert!(is_competing_socket(name), "{name}");
        }
        for name in [OWN_NAME, "kubelet.sock", "nvidia-mig-1g.10gb.sock", "amd.com_gpu"] {
            assert!(!is_competing_socket(name), "{name}");
        }
    }
}
