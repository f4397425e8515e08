//! The steps of one round on a joined node: mend it, take up an edit, follow the cluster, stay enrolled.

use identity::Intent;
use model::config::RepairMode;
use model::health::State;
use model::repair::History;
use model::{Problem, Result, paths, recipes};

use super::edit::{self, Edit};
use super::mend::{Licence, Mended, mend};
use super::{Caller, Metrics, Round, findings, notes, overlay, rediscover, removal};
use crate::session::Session;
use crate::{admission, adoption, bootstrap, enrolment, join};

pub struct Pass<'a> {
    pub session: &'a mut Session,
    pub history: &'a mut History,
    pub round: &'a mut Round,
    pub caller: &'a Caller,
    /// Whether kubelet may be restarted to register a missing Node.
    pub may_register: bool,
}

impl Pass<'_> {
    pub async fn run(&mut self) -> Result<()> {
        if !matches!(self.caller, Caller::Onlooker) {
            self.heed_removal().await;
        }
        let found = Edit::find(self.session).map_err(edit::holding);
        let edit = self.noted(found).flatten().filter(|_| self.round.health.state == State::Joined);
        let stated = edit.as_ref().map_or(self.session.config()?, |edit| &edit.config);
        let (mode, paused_until, retired) =
            (stated.repair, notes::paused_until(), notes::retirement());
        self.round.metrics = Some(Metrics { listen: stated.metrics });
        (self.round.health.repair_mode, self.round.health.paused_until) = (mode, paused_until);
        let acts = retired.is_none()
            && match self.caller {
                Caller::Onlooker => false,
                Caller::Operator => true,
                Caller::Service(_) => mode == RepairMode::Auto && paused_until.is_none(),
            };
        let renews = retired.is_none() && !matches!(self.caller, Caller::Onlooker);

        if acts {
            let finished = adoption::finish(self.session).await;
            self.noted(finished);
            // An edit may bring a fresh token, and is taken up next.
            let kept = self.keep_certificate(edit.is_none()).await;
            self.noted(kept);
        }
        let has_overlay = !self.session.config()?.hubs.is_empty();
        if mode != RepairMode::Disabled || !matches!(self.caller, Caller::Service(_)) {
            let last_good = self.session.inputs.clone();
            let converged = self.converge(edit, acts).await;
            if converged.is_err() {
                self.session.inputs = last_good;
            }
            self.noted(converged);
        }
        self.round.health.problems.extend(bootstrap::lapse(self.session.machine.membership()?));
        if renews
            && self.session.config()?.hands_out_certificate()
            && let Some(membership) = &mut self.session.machine.membership
        {
            let renewed = bootstrap::renew(membership, self.history).await;
            self.noted(renewed);
        }
        if renews {
            let followed = self.follow_cluster(acts).await;
            self.noted(followed);
        }
        if has_overlay {
            self.stay_enrolled(renews, acts).await?;
            self.round.due = self.round.health.name.as_deref().and_then(enrolment::renewal);
        }
        Ok(())
    }

    /// In every mode, and through a pause: a removal is an administrator's order.
    async fn heed_removal(&mut self) {
        match removal::enforce(self.session).await {
            Ok(None) => {}
            Ok(Some(problem)) | Err(problem) => {
                self.may_register = false;
                self.round.health.problems.push(problem);
            }
        }
    }

    fn noted<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|problem| self.round.health.problems.push(problem)).ok()
    }

    async fn mend(&mut self, licence: Licence) -> Result<Option<Problem>> {
        let Mended { repaired, drift, problems, breakdown, watched } =
            mend(self.session, self.history, licence, self.may_register).await?;
        let health = &mut self.round.health;
        health.repaired.extend(repaired);
        (health.drift, self.round.watched) = (drift, watched);
        let new: Vec<_> =
            problems.into_iter().filter(|one| !health.problems.contains(one)).collect();
        health.problems.extend(new);
        Ok(breakdown)
    }

    /// The last good input is mended first, since that needs no network and gives an edit a
    /// working node to be judged on.
    async fn converge(&mut self, edit: Option<Edit>, acts: bool) -> Result<()> {
        let checked = match &edit {
            Some(edit) => {
                Some(edit.check(self.session, self.history).await.map(|inputs| (edit, inputs)))
            }
            None => None,
        };
        let edited = checked.and_then(|checked| self.noted(checked));
        let last_good = self.session.inputs.clone();
        if !acts {
            if let Some((edit, inputs)) = edited {
                if !edit.config.same_membership(self.session.config()?) {
                    self.round.health.warnings.push(Problem::new(
                        format!("an edit of {} is not in force", paths::CONFIG),
                        "it changes the cluster, the identity, the overlay or the proxy, and has not been applied",
                        "`nodegraft init` applies it, or says why not.",
                    ));
                }
                self.session.inputs = inputs;
            }
            self.mend(Licence::Look).await?;
            self.session.inputs = last_good;
            return Ok(());
        }
        if let Some((edit, _)) = &edited
            && edit.config.same_membership(self.session.config()?)
        {
            self.session.held.extend(crate::containerd::held_for_edit().await);
        }
        let mended = self.mend(Licence::Repair).await;
        self.session.held.clear();
        let was_broken = mended?.is_some();
        let Some((edit, inputs)) = edited else { return self.session.accept().await };

        let offline = edit.config.same_membership(self.session.config()?);
        self.session.inputs = inputs;
        if !offline
            && let Err(problem) =
                join::learn(self.session, &edit.config, Intent::Unstated, false).await
        {
            return Err(edit::holding(
                problem.during(format!("cannot apply the edit of {}", paths::CONFIG)),
            ));
        }
        tracing::info!("applying the edited settings");
        if !offline {
            bootstrap::hand_over(&self.session.machine).await?;
        }
        match self.mend(Licence::Edit).await? {
            Some(breakdown) if !was_broken => {
                let health = &mut self.round.health;
                health.problems.retain(|problem| *problem != breakdown);
                let problem =
                    edit::holding(breakdown.during("an edit of the settings was taken back"));
                self.history.rejected = Some((edit.digest.clone(), problem.clone()));
                health.problems.push(problem);
                self.session.inputs = last_good;
                self.mend(Licence::Edit).await.map(drop)
            }
            _ => self.session.accept().await,
        }
    }

    /// Puts back a lost client certificate, or gets a new one while the token lasts.
    async fn keep_certificate(&mut self, may_ask: bool) -> Result<()> {
        if may_ask && bootstrap::lapse(self.session.machine.membership()?).is_some() {
            let config = self.session.config()?.clone();
            join::learn(self.session, &config, Intent::Unstated, false).await?;
        }
        bootstrap::hand_over(&self.session.machine).await.map(drop)
    }

    async fn follow_cluster(&mut self, acts: bool) -> Result<()> {
        let Some(mut connection) = rediscover::changed(self.session, self.history).await? else {
            return Ok(());
        };
        let known = &self.session.machine.membership()?.cluster.connection;
        // The tunnel follows in every mode. A new authority restarts kubelet, and so is a repair.
        if !acts && std::mem::replace(&mut connection.ca, known.ca.clone()) != known.ca {
            self.history.authority_is_pending = true;
            self.round.health.problems.push(Problem::new(
                "the cluster's certificate authority has changed",
                "repair is paused or only reports, so kubelet has the old one",
                "Run `nodegraft repair`.",
            ));
        }
        if connection == *known {
            return Ok(());
        }
        let mut inputs = self.session.inputs.clone();
        inputs.cluster.iter_mut().for_each(|cluster| cluster.connection = connection.clone());
        recipes::desire(&inputs)?;
        tracing::info!(
            "the cluster's certificate authority or its endpoint's addresses have changed"
        );
        self.session.inputs = inputs;
        if let Some(membership) = &mut self.session.machine.membership {
            membership.api = admission::api(&membership.identity, &connection, None)?;
            membership.cluster.connection = connection;
        }
        self.mend(if acts { Licence::Edit } else { Licence::Overlay }).await.map(drop)
    }

    async fn stay_enrolled(&mut self, renews: bool, acts: bool) -> Result<()> {
        let (status, config) = (overlay().await, self.session.config()?.clone());
        let name = self.round.health.name.clone().unwrap_or_default();
        if !renews || !findings::enrolment_is_due(&name, status.as_ref()) {
            return status.as_ref().map_or(Ok(()), findings::hubs);
        }
        let learned = async {
            match enrolment::refresh(&config.hubs, self.session.machine.membership()?).await? {
                None => join::learn(self.session, &config, Intent::Unstated, false).await,
                overlay => {
                    self.session.inputs.overlay = overlay;
                    Ok(())
                }
            }
        };
        learned.await.map_err(|problem| problem.during("cannot renew the overlay's enrolment"))?;
        self.mend(if acts { Licence::Edit } else { Licence::Overlay }).await.map(drop)
    }
}
