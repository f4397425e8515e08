//! One pass over a joined node, within what unattended repair may do.

use std::path::{Path, PathBuf};

use host::{kernel, units, watch};
use jiff::Timestamp;
use model::paths::{self, KUBELET_UNIT};
use model::plan::{Action, Change, Step};
use model::recipes::pod_network;
use model::repair::History;
use model::resource::{Id, Kind};
use model::{Problem, Result};

use crate::ready;
use crate::session::{Session, Survey};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Licence {
    /// Only report.
    Look,
    /// Only what a new enrolment changes.
    Overlay,
    /// Everything that does not keep recurring.
    Repair,
    /// Everything: the input has changed, so nothing counts as recurring.
    Edit,
}

#[derive(Default)]
pub struct Mended {
    pub repaired: Vec<Step>,
    pub drift: Vec<Step>,
    pub problems: Vec<Problem>,
    /// Why a service that was restarted did not come up.
    pub breakdown: Option<Problem>,
    pub watched: Vec<PathBuf>,
}

pub async fn mend(
    session: &Session,
    history: &mut History,
    licence: Licence,
    may_register: bool,
) -> Result<Mended> {
    let mut survey = session.survey().await?;
    let wanted = session.changes(&survey);
    let mut mended = Mended { watched: watched(session, &survey), ..Mended::default() };
    mended.problems.clone_from(&survey.desired.contested);
    for change in &wanted {
        let of_overlay = change
            .resource
            .as_ref()
            .is_some_and(|one| matches!(one.recipe, "overlay" | "pod-network"))
            || change.id == Id::file(pod_network::config_path());
        let restarts_kubelet =
            change.id == Id::unit(KUBELET_UNIT) && change.action == Action::Restart;
        let refusal = permit(change, &wanted, history, licence).err();
        if refusal.is_some()
            || (licence == Licence::Overlay && !of_overlay)
            || (restarts_kubelet && !may_register)
        {
            survey.desired.held.insert(change.id.clone());
        }
        let failed = history
            .failures
            .get(&change.id)
            .filter(|_| refusal.is_some() || licence == Licence::Look);
        mended.problems.extend(refusal.into_iter().chain(failed.cloned()));
    }
    // The rest of that recipe would switch swap off at kubelet's next start.
    if survey.desired.held.iter().any(|id| id.kind == Kind::Swap) {
        let rest = survey.desired.resources.iter().filter(|one| one.recipe == "swap");
        survey.desired.held.extend(rest.map(|one| one.id()));
    }
    // nouveau must not go while there is no driver to follow it.
    if survey
        .desired
        .held
        .iter()
        .any(|id| matches!(id.kind, Kind::PackageSet | Kind::ModuleBlacklist))
    {
        survey.desired.hold_gpus();
    }
    if licence == Licence::Look {
        return Ok(Mended { drift: wanted.iter().map(Step::from).collect(), ..mended });
    }

    let mut outcome = session.carry_out(&session.changes(&survey)).await?;
    let kubelet = Id::unit(KUBELET_UNIT);
    if outcome.done.iter().any(|change| change.id == kubelet)
        && let Err(problem) = ready::kubelet_comes_up(&session.config()?.kubelet).await
    {
        outcome.failures.insert(kubelet, problem);
    }
    let mut failed_units = outcome.failures.iter().filter(|(id, _)| id.kind == Kind::Unit);
    let recurring = outcome.done.iter().filter(|change| !change.follows).map(|change| &change.id);
    let is_costly =
        |id: &&Id| matches!(id.kind, Kind::Unit | Kind::PackageSet | Kind::ModuleBlacklist);
    let counted: std::collections::BTreeSet<&Id> =
        recurring.chain(outcome.failures.keys().filter(is_costly)).collect();
    counted
        .into_iter()
        .filter(|_| licence == Licence::Repair)
        .for_each(|id| history.count(id, Timestamp::now()));
    for change in &outcome.done {
        *history.totals.entry(change.id.kind.to_string()).or_default() += 1;
    }
    mended.breakdown = failed_units.next().map(|(_, problem)| problem.clone());
    mended.problems.extend(outcome.failures.values().cloned());
    outcome.done.sort_by_key(|done| wanted.iter().position(|change| change.id == done.id));
    mended.repaired = outcome.done.iter().map(Step::from).collect();
    mended.drift =
        wanted.iter().filter(|one| !outcome.settled.contains(&one.id)).map(Step::from).collect();
    history.failures.retain(|id, _| survey.desired.held.contains(id));
    history.failures.extend(outcome.failures);
    Ok(mended)
}

fn permit(change: &Change, plan: &[Change], history: &History, licence: Licence) -> Result<()> {
    if change.id.kind == Kind::Swap {
        kernel::check_swap_fits()?;
    }
    let allows =
        |id| if licence == Licence::Edit { Ok(()) } else { history.allows(id, Timestamp::now()) };
    // A unit gets another chance when one of its files does.
    let has_new_file = change.id.kind == Kind::Unit
        && plan.iter().any(|other| {
            other.restarts.as_ref() == Some(&change.id.name) && allows(&other.id).is_ok()
        });
    if has_new_file { Ok(()) } else { allows(&change.id) }
}

/// The paths whose change calls for a pass.
fn watched(session: &Session, survey: &Survey) -> Vec<PathBuf> {
    let mut paths = model::runtime::fragments::watched(&session.inputs.facts.containerd_fragments);
    paths.push(Path::new(paths::CNI_CONFIG_DIR).join(watch::ANY));
    for id in survey.desired.resources.iter().map(|resource| resource.id()) {
        match id.kind {
            Kind::File | Kind::PackagedProgram | Kind::SwapLines => paths.push(id.name.into()),
            Kind::Archive => session.machine.book.read(|ledger| {
                paths.extend(ledger.members(&id).map(|(member, _)| PathBuf::from(&member.name)))
            }),
            Kind::Unit => paths.push(watch::sign_of_unit(&id.name)),
            Kind::Autostart => paths.extend(units::start_links(&id.name)),
            _ => {}
        }
    }
    paths
}
