//! The firewalls that a machine's owner runs.

mod firewall_cmd;
pub mod firewalld;
mod firewalld_direct;
mod tables;
pub mod ufw;

use model::facts::Firewall;

pub use self::tables::owners_tables;

pub async fn running() -> Option<Firewall> {
    if firewalld::is_running().await {
        Some(Firewall::Firewalld)
    } else if ufw::is_active().await {
        Some(Firewall::Ufw)
    } else {
        None
    }
}
