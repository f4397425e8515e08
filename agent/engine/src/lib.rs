//! Runs plans. A verb opens a session, learns what its recipes wait for, and converges.

mod admission;
mod apply;
mod book;
mod enrolment;
mod install;
mod join;
mod machine;
mod observe;
mod pass;
mod place;
mod ready;
mod session;
mod software;

pub use self::book::Book;
pub use self::install::{Installed, install};
pub use self::join::{Joined, Preview, join, preview};
pub use self::pass::run_in_order;
pub use self::session::Options;
