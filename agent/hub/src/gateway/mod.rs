//! Keeps the VPC's routes to the overlay at one replica, which a Lease elects.

mod ec2;
mod failover;
mod vpc_routes;

pub use self::ec2::Ec2Vpc;
pub use self::failover::{ELECTION, Gateway};
pub use self::vpc_routes::{OverlayRoute, RouteState, Vpc, VpcRoutes};
