//! Resources that several components need.

use crate::paths;
use crate::resource::{Id, Package, Resource, Spec};

pub fn package(package: Package) -> Resource {
    Spec::Packages(vec![package]).into()
}

pub fn unit_file(unit: &'static str, text: &str) -> Resource {
    Resource::file(paths::unit_file(unit), text).restarts(unit)
}

/// A unit that runs now and, once it has started, at each boot. Its file is ours or a package's.
pub fn service(unit: &str, own_file: bool) -> [Resource; 2] {
    let file = own_file.then(|| paths::unit_file(unit));
    let running = Spec::Running { unit: unit.to_owned(), file };
    [running.into(), Resource::from(Spec::Autostart(unit.to_owned())).needs(Id::unit(unit))]
}
