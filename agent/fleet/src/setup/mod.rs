//! `setup --cluster`: prepares an EKS cluster for nodes, with one CloudFormation stack.

mod prepared;
pub mod ranges;
pub mod settings;
pub mod stack;

pub use self::prepared::{Prepared, StoredUrl};
