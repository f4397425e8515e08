//! Whether containerd can still read the registries' CA files, which are not ours to repair.

use model::health::Outcome;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    if view.registry_cas.is_empty() {
        return vec![Outcome::skip("no registry has a caFile")];
    }
    let outcome = |(path, usable): (&String, &model::Result<()>)| {
        Outcome::of(usable.clone().map(|()| format!("{path} can be used")))
    };
    view.registry_cas.iter().map(outcome).collect()
}
