//! The AWS calls of a hybrid node and a hub. Region and credentials are always passed in: only
//! [`workstation`] takes them from the environment or a shared profile, and only [`instance`] from
//! EC2's metadata.

pub mod certificate_files;
mod credentials;
pub mod ec2;
pub mod ecr;
pub mod eks;
mod endpoint;
mod error;
pub mod instance;
mod retry;
pub mod roles_anywhere;
pub mod s3;
mod sdk;
mod signing;
pub mod ssm;
pub mod sts;
mod transport;
pub mod workstation;
pub mod x509;

pub use credentials::Credentials;
pub use error::{Error, Refusal, clock_offset};
