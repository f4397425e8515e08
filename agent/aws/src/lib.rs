//! The AWS calls of a hybrid node, a hub and a workstation. Region and credentials are always passed in: only
//! [`workstation`] takes them from the environment or a shared profile, and only [`instance`] from
//! EC2's metadata.

pub mod activations;
pub mod certificate_files;
pub mod cloudformation;
mod credentials;
pub mod ec2;
pub mod ecr;
pub mod eks;
pub mod eks_admin;
mod endpoint;
mod error;
pub mod iam;
pub mod instance;
mod query;
mod retry;
pub mod roles_anywhere;
pub mod s3;
mod sdk;
mod signing;
pub mod ssm;
pub mod ssm_admin;
pub mod sts;
mod transport;
pub mod vpc;
pub mod workstation;
pub mod x509;

pub use credentials::Credentials;
pub use error::{Error, Refusal, clock_offset};
