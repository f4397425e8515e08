//! What the Rust tests share. Nothing here is linked into the product.

pub mod formats;
pub mod generated;
pub mod property;
