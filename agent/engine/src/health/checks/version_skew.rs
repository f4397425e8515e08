//! kubelet's version skew from the control plane.

use model::health::Outcome;

use crate::health::survey::{Probed, Survey};

pub async fn probe(survey: &Survey) -> Probed {
    let cluster = survey.access().await?.cluster.version;
    let Some(release) = &survey.ledger.release else {
        return Ok(Outcome::skip("no kubelet is installed yet"));
    };
    let kubelet = release.version;
    let fits = model::checks::version_skew(kubelet, cluster);
    Ok(Outcome::of(fits.map(|()| format!("kubelet {kubelet} fits the cluster's {cluster}"))))
}
