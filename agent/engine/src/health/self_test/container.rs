//! The part that starts a container.

use host::images::{self, test_container};
use model::health::Outcome;
use model::self_test::Part;

use super::part_result::PartResult;

pub async fn run() -> PartResult {
    let settings = images::sandbox_settings();
    if !settings.uses_runc_shim() {
        let reason = format!("the default runtime is {}", settings.runtime_type);
        return PartResult::skipped(Part::Container, &reason);
    }
    let Some(name) = &settings.pause_image else {
        return PartResult::skipped(Part::Container, "containerd's settings name no pause image");
    };
    // Either is drift.
    let Some(image) = images::details(name).await else {
        return PartResult::put_off(Part::Container, "it needs containerd and the pause image");
    };
    let started = async {
        test_container::remove(&settings).await?;
        test_container::start(&settings, &image).await
    };
    let started = started.await;
    let removed = test_container::remove(&settings).await;
    let passed = format!("a container starts, on the snapshotter {}", settings.snapshotter);
    let outcome = Outcome::of(started.and(removed).map(|()| passed));
    PartResult { part: Part::Container, outcomes: vec![outcome], is_put_off: false }
}
