//! All use of NVML, on one thread, because its calls block: the scan, and then each GPU's health.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{EventSet, Nvml};
use tokio::sync::oneshot;

use crate::cdi;
use crate::fabric::FabricManager;
use crate::inventory::{Fault, Gpu, LIBRARIES, LOADED_VERSION};
use crate::nvml::describe;
use crate::state::SharedInventory;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const RESCAN_INTERVAL: Duration = Duration::from_secs(300);
/// Xids that a faulty application causes. The GPU is fine afterwards.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
/// NVML's number for an Xid that it cannot name.
const UNKNOWN_XID: u64 = 999;

/// The CDI file mounts those that exist, and no container starts while one of them is missing.
const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

/// Differs once the module, the libraries, the toolkit or the driver's services have changed.
#[derive(PartialEq)]
struct DriverFingerprint(Option<String>, Vec<Option<(u64, i64)>>);

impl DriverFingerprint {
    fn take() -> Self {
        let tools = ["/usr/bin", "/usr/local/bin"].map(|folder| Path::new(folder).join(cdi::TOOL));
        let files =
            LIBRARIES.map(Into::into).into_iter().chain(tools).chain(SOCKETS.map(Into::into));
        // A package gives its files whatever modification time it likes.
        let times = files.map(|path| path.metadata().ok().map(|file| (file.ino(), file.ctime())));
        Self(std::fs::read_to_string(LOADED_VERSION).ok(), times.collect())
    }
}

/// Returns when the driver has changed. `scanned` is dropped once the first scan's result is
/// in the inventory.
pub fn run(state: &SharedInventory, scanned: oneshot::Sender<()>) {
    let mut scanned = Some(scanned);
    let mut fabric_manager = FabricManager::from_environment();
    fabric_manager.check(state);
    loop {
        // Starting NVML may load the module, which is no change.
        let started = Nvml::init();
        let fingerprint = DriverFingerprint::take();
        let began = Instant::now();
        let nvml = started.map_err(|error| format!("NVML does not start: {error}"));
        let events = nvml.as_ref().map_err(String::clone).and_then(|nvml| scan(nvml, state));
        if let Err(error) = &events {
            if state.snapshot().error.as_ref() != Some(error) {
                log::warn!("{error}");
            }
            state.update(|inventory| inventory.error = Some(error.clone()));
        }
        drop(scanned.take());
        let is_transient =
            |gpu: &Gpu| matches!(gpu.fault, Some(Fault::Partitioned | Fault::Undescribed));
        let pause = match events {
            Err(_) => RETRY_INTERVAL,
            Ok(_) if state.snapshot().gpus.iter().any(is_transient) => RESCAN_INTERVAL,
            Ok(_) => Duration::MAX,
        };
        while began.elapsed() < pause {
            match nvml.as_ref().ok().zip(events.as_ref().ok()) {
                Some((nvml, events)) => watch(nvml, events, state),
                None => std::thread::sleep(POLL_INTERVAL),
            }
            fabric_manager.check(state);
            if DriverFingerprint::take() != fingerprint {
                return log::info!("the driver or the toolkit has changed");
            }
        }
    }
}

/// A GPU that has failed stays so, and one that was there earlier in this boot is lost.
fn merged(earlier: Vec<Gpu>, mut found: Vec<Gpu>) -> Vec<Gpu> {
    for old in earlier {
        let permanent = old.fault.filter(|fault| matches!(fault, Fault::Xid(_) | Fault::Lost));
        match found.iter_mut().find(|new| new.uuid == old.uuid) {
            Some(new) => new.fault = permanent.or(new.fault),
            None => found.push(Gpu { fault: permanent.or(Some(Fault::Lost)), ..old }),
        }
    }
    found.sort_by(|a, b| a.address.cmp(&b.address));
    found
}

fn scan<'a>(nvml: &'a Nvml, state: &SharedInventory) -> Result<Vec<EventSet<'a>>, String> {
    let failed = |error: NvmlError| format!("NVML does not list the GPUs: {error}");
    let driver = Some(nvml.sys_driver_version().map_err(failed)?);
    let mut found = Vec::new();
    let mut events = Vec::new();
    for index in 0..nvml.device_count().map_err(failed)? {
        let seen = nvml.device_by_index(index).and_then(|device| Ok((describe(&device)?, device)));
        let Ok((gpu, device)) = seen.inspect_err(|error| log::warn!("GPU {index}: {error}")) else {
            continue;
        };
        // A refusal destroys the set, so each GPU has its own.
        let set = nvml.create_event_set().map_err(failed)?;
        match device.register_events(EventTypes::CRITICAL_XID_ERROR, set) {
            Ok(set) => events.push(set),
            Err(refusal) => log::warn!("{} reports no Xids: {}", gpu.uuid, refusal.error),
        }
        found.push(gpu);
    }
    let earlier = state.snapshot();
    if earlier.driver != driver {
        cdi::withdraw();
    }
    let mut gpus = merged(earlier.gpus, found);
    let healthy: Vec<_> =
        gpus.iter().filter(|gpu| gpu.fault.is_none()).map(|gpu| &*gpu.uuid).collect();
    let generated = cdi::generate(&healthy).inspect_err(|error| log::warn!("{error}"));
    let described = cdi::described();
    for gpu in gpus.iter_mut().filter(|gpu| !described.contains(&gpu.uuid)) {
        gpu.fault.get_or_insert(Fault::Undescribed);
    }
    // A file from an earlier run with this driver is still good.
    let error = if described.is_empty() { generated.err() } else { None };
    log::info!("found {} GPUs", gpus.len());
    state.update(|inventory| {
        inventory.driver = driver;
        inventory.gpus = gpus;
        inventory.error = error.clone();
    });
    error.map_or(Ok(events), Err)
}

/// Takes one [`POLL_INTERVAL`].
fn watch(nvml: &Nvml, events: &[EventSet<'_>], state: &SharedInventory) {
    std::thread::sleep(POLL_INTERVAL);
    for set in events {
        // A GPU that keeps reporting must not starve the others.
        for event in std::iter::from_fn(|| set.wait(0).ok()).take(64) {
            let xid = match event.event_data {
                Some(XidError::Value(xid)) => xid,
                Some(XidError::Unknown) => UNKNOWN_XID,
                None => continue,
            };
            match event.device.uuid() {
                Ok(uuid) if APPLICATION_XIDS.contains(&xid) => {
                    log::info!("{uuid} stays in service after an application's Xid {xid}")
                }
                Ok(uuid) => mark_faulty(state, &uuid, Fault::Xid(xid)),
                Err(error) => log::warn!("Xid {xid} of a GPU that does not answer: {error}"),
            }
        }
    }
    for gpu in state.snapshot().gpus.iter().filter(|gpu| gpu.fault.is_none()) {
        let answer = nvml.device_by_uuid(gpu.uuid.as_str()).and_then(|device| device.memory_info());
        if matches!(answer, Err(NvmlError::GpuLost | NvmlError::NotFound | NvmlError::Unknown)) {
            mark_faulty(state, &gpu.uuid, Fault::Lost);
        }
    }
}

fn mark_faulty(state: &SharedInventory, uuid: &str, fault: Fault) {
    state.update(|inventory| {
        for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid && gpu.fault.is_none()) {
            log::warn!("{uuid} is out of service: {fault}");
            gpu.fault = Some(fault);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(name: &str, fault: Option<Fault>) -> Gpu {
        Gpu { uuid: name.into(), address: name.into(), fault, ..Gpu::default() }
    }

    #[test]
    fn only_failures_of_the_card_outlast_a_restart() {
        let xid = Some(Fault::Xid(48));
        let earlier = vec![gpu("a", xid), gpu("b", None), gpu("c", Some(Fault::Partitioned))];
        assert_eq!(
            merged(earlier, vec![gpu("a", None), gpu("c", None), gpu("d", None)]),
            [gpu("a", xid), gpu("b", Some(Fault::Lost)), gpu("c", None), gpu("d", None)]
        );
    }
}
