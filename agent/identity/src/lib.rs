//! The node's identity. AWS's providers yield a node name and credentials; from those come the
//! Kubernetes token, registry credentials and the credentials file. A bootstrap token yields a
//! client certificate.

mod aws_profiles;
mod cache;
pub mod certificate;
mod choice;
mod credentials_file;
mod establish;
mod lock;
mod node_identity;
mod roles_anywhere;
mod spent;
mod ssm;
pub mod ssm_agent;
mod teardown;

pub use self::cache::CachedCredentials;
pub use self::choice::Intent;
pub use self::establish::{
    bind_to_machine, check_node_name, establish, establish_dry_run, keeps_name,
};
pub use self::node_identity::{Identity, Token, check_is_no_clone};
pub use self::spent::SpentActivations;
pub use self::teardown::{deregister, withdraw_credentials};
