//! Lets the pods end by themselves when the machine shuts down. systemd would kill them at the very end.

use host::{images, units};
use model::shutdown::TOTAL_LIMIT;
use sd_notify::NotifyState;

use crate::daemon::notify;
use crate::failure::Failure;

/// Does nothing when only kubelet has stopped.
pub async fn stop_pods() -> Result<(), Failure> {
    if units::is_shutting_down().await? {
        tracing::info!("stopping the pods, because the machine is shutting down");
        notify(NotifyState::ExtendTimeoutUsec(TOTAL_LIMIT.as_micros() as u32));
        images::stop_containers_gracefully().await?;
    }
    Ok(())
}
