//! The overlay's `OverlayPeer` records, one for each node and each hub, as both the hubs and an
//! administrator's commands read and change them.

mod api;
mod aws_role;
pub mod backup;
pub mod check_request;
mod hub_client;
mod peer;
mod records;

pub use self::api::{APPLY_MANIFEST, NAMESPACE, Record, RecordApi, RecordSpec, explain};
pub use self::aws_role::AwsRole;
pub use self::hub_client::HubClient;
pub use self::peer::{PeerRecord, PeerRecords, PeerSpec, Revocation};
pub use self::records::{Lookup, PeerState, PeerSummary, Records};
