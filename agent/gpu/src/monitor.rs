//! All use of NVML, on one thread, because its calls block: the survey, and then each GPU's health.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use tokio::sync::oneshot;

use crate::board::Board;
use crate::cdi;
use crate::fabric::FabricManager;
use crate::inventory::{Fault, Gpu, LIBRARIES, LOADED_VERSION};

const GLANCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);
const SECOND_LOOK: Duration = Duration::from_secs(300);
/// Xids that a faulty application causes. The GPU is fine afterwards.
const OF_APPLICATIONS: [u64; 6] = [13, 31, 43, 45, 68, 109];
/// NVML's number for an Xid that it cannot name.
const UNKNOWN_XID: u64 = 999;

/// The CDI file mounts those that exist, and no container starts while one of them is missing.
const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

/// Differs once the module, the libraries, the toolkit or the driver's services have changed.
#[derive(PartialEq)]
struct Stamp(Option<String>, Vec<Option<(u64, i64)>>);

impl Stamp {
    fn take() -> Self {
        let tools = ["/usr/bin", "/usr/local/bin"].map(|folder| Path::new(folder).join(cdi::TOOL));
        let files =
            LIBRARIES.map(Into::into).into_iter().chain(tools).chain(SOCKETS.map(Into::into));
        // A package gives its files whatever modification time it likes.
        let times = files.map(|path| path.metadata().ok().map(|one| (one.ino(), one.ctime())));
        Self(std::fs::read_to_string(LOADED_VERSION).ok(), times.collect())
    }
}

/// Returns when the driver has changed. `surveyed` ends once the board says how things stand.
pub fn run(board: &Board, surveyed: oneshot::Sender<()>) {
    let mut surveyed = Some(surveyed);
    let mut fabric_manager = FabricManager::from_environment();
    fabric_manager.check(board);
    loop {
        // Starting NVML may load the module, which is no change.
        let started = Nvml::init();
        let (stamp, began) = (Stamp::take(), Instant::now());
        let nvml = started.map_err(|error| format!("NVML does not start: {error}"));
        let events = nvml.as_ref().map_err(String::clone).and_then(|nvml| survey(nvml, board));
        if let Err(trouble) = &events {
            if board.now().trouble.as_ref() != Some(trouble) {
                log::warn!("{trouble}");
            }
            board.change(|all| all.trouble = Some(trouble.clone()));
        }
        drop(surveyed.take());
        let may_pass =
            |gpu: &Gpu| matches!(gpu.fault, Some(Fault::Partitioned | Fault::Undescribed));
        let pause = match events {
            Err(_) => RETRY,
            Ok(_) if board.now().gpus.iter().any(may_pass) => SECOND_LOOK,
            Ok(_) => Duration::MAX,
        };
        while began.elapsed() < pause {
            match nvml.as_ref().ok().zip(events.as_ref().ok()) {
                Some((nvml, events)) => watch(nvml, events, board),
                None => std::thread::sleep(GLANCE),
            }
            fabric_manager.check(board);
            if Stamp::take() != stamp {
                return log::info!("the driver or the toolkit has changed");
            }
        }
    }
}

fn describe(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let place = device.pci_info()?;
    let memory = match device.memory_info() {
        // These share the machine's memory.
        Err(NvmlError::NotSupported) => 0,
        other => other?.total,
    };
    Ok(Gpu {
        uuid: device.uuid()?,
        address: format!("{:04x}:{:02x}:{:02x}.0", place.domain, place.bus, place.device),
        model: device.name()?,
        memory_mib: memory >> 20,
        fault: device.mig_mode().is_ok_and(|mode| mode.current != 0).then_some(Fault::Partitioned),
    })
}

/// A GPU that has failed stays so, and one that was there earlier in this boot is lost.
fn merged(earlier: Vec<Gpu>, mut found: Vec<Gpu>) -> Vec<Gpu> {
    for old in earlier {
        let lasting = old.fault.filter(|fault| matches!(fault, Fault::Xid(_) | Fault::Lost));
        match found.iter_mut().find(|new| new.uuid == old.uuid) {
            Some(new) => new.fault = lasting.or(new.fault),
            None => found.push(Gpu { fault: lasting.or(Some(Fault::Lost)), ..old }),
        }
    }
    found.sort_by(|one, other| one.address.cmp(&other.address));
    found
}

fn survey<'a>(nvml: &'a Nvml, board: &Board) -> Result<Vec<EventSet<'a>>, String> {
    let failed = |error: NvmlError| format!("NVML does not list the GPUs: {error}");
    let driver = Some(nvml.sys_driver_version().map_err(failed)?);
    let (mut found, mut events) = (Vec::new(), Vec::new());
    for index in 0..nvml.device_count().map_err(failed)? {
        let seen = nvml.device_by_index(index).and_then(|one| Ok((describe(&one)?, one)));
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
    let earlier = board.now();
    if earlier.driver != driver {
        cdi::withdraw();
    }
    let mut gpus = merged(earlier.gpus, found);
    let healthy: Vec<_> =
        gpus.iter().filter(|gpu| gpu.fault.is_none()).map(|gpu| &*gpu.uuid).collect();
    let (generated, described) = (cdi::generate(&healthy), cdi::described());
    for gpu in gpus.iter_mut().filter(|gpu| !described.contains(&gpu.uuid)) {
        gpu.fault.get_or_insert(Fault::Undescribed);
    }
    // A file from an earlier run with this driver is still good.
    let trouble =
        generated.inspect_err(|said| log::warn!("{said}")).err().filter(|_| described.is_empty());
    log::info!("found {} GPUs", gpus.len());
    board.change(|all| (all.driver, all.gpus, all.trouble) = (driver, gpus, trouble.clone()));
    trouble.map_or(Ok(events), Err)
}

/// Takes one [`GLANCE`].
fn watch(nvml: &Nvml, events: &[EventSet<'_>], board: &Board) {
    std::thread::sleep(GLANCE);
    for set in events {
        // A GPU that keeps reporting must not starve the others.
        for event in std::iter::from_fn(|| set.wait(0).ok()).take(64) {
            let xid = match event.event_data {
                Some(XidError::Value(xid)) => xid,
                Some(XidError::Unknown) => UNKNOWN_XID,
                None => continue,
            };
            match event.device.uuid() {
                Ok(uuid) if OF_APPLICATIONS.contains(&xid) => {
                    log::info!("{uuid} stays in service after an application's Xid {xid}")
                }
                Ok(uuid) => take_out(board, &uuid, Fault::Xid(xid)),
                Err(error) => log::warn!("Xid {xid} of a GPU that does not answer: {error}"),
            }
        }
    }
    for gpu in board.now().gpus.iter().filter(|gpu| gpu.fault.is_none()) {
        let answer = nvml.device_by_uuid(gpu.uuid.as_str()).and_then(|device| device.memory_info());
        if matches!(answer, Err(NvmlError::GpuLost | NvmlError::NotFound | NvmlError::Unknown)) {
            take_out(board, &gpu.uuid, Fault::Lost);
        }
    }
}

fn take_out(board: &Board, uuid: &str, fault: Fault) {
    board.change(|all| {
        for gpu in all.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid && gpu.fault.is_none()) {
            log::warn!("{uuid} is out of service: {fault}");
            gpu.fault = Some(fault);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(name: &str, fault: Option<Fault>) -> Gpu {
        Gpu { uuid: name.into(), address: name.into(), model: String::new(), memory_mib: 0, fault }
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
