//! The commands as an operator or the daemon runs them, and what is true of a node that works.

use std::time::Duration;

use identity::Intent;
use model::config::Config;
use model::drain::Deletions;
use model::health::{Health, State};
use model::resource::Id;
use model::rollout::{PROGRESS, REQUEST, RolloutProgress};
use model::runtime::UpgradeLimit;
use model::{Result, Version, VersionRequest, paths};
use nodegraft_engine::discover::UpgradeRequest;
use nodegraft_engine::ops::join;
use nodegraft_engine::ops::repair::{self, Caller};
use nodegraft_engine::ops::self_update::{AgentSource, SelfUpdateOptions};
use nodegraft_engine::ops::uninstall::UninstallOptions;
use nodegraft_engine::ops::upgrade::{self, UpgradeOptions, Upgraded};

use super::process::{Machine, Process};
use super::world::FATAL_SETTING;
use crate::samples;

pub const MINUTE: Duration = Duration::from_secs(60);

/// Lines under `spec`.
pub fn max_pods(count: u32) -> String {
    format!("  kubelet: {{config: {{maxPods: {count}}}}}\n")
}

pub fn fatal_setting() -> String {
    format!("  kubelet: {{config: {{featureGates: {{{FATAL_SETTING}: true}}}}}}\n")
}

pub fn upgrade_to(version: Version, config: Option<Config>) -> UpgradeOptions {
    let version = VersionRequest::Exact(version);
    UpgradeOptions {
        request: Some(UpgradeRequest {
            version,
            config,
            downgrade: false,
            manifest: None,
            containerd: UpgradeLimit::Any,
        }),
        reboot: false,
        turn: None,
        cordon: true,
        evict: true,
        may_delete: Deletions::default(),
        timeout: 20 * MINUTE,
        ready_timeout: MINUTE,
    }
}

pub fn reboot() -> UpgradeOptions {
    UpgradeOptions { request: None, reboot: true, ..upgrade_to(super::OLD, None) }
}

pub fn uninstall_with_drain() -> UninstallOptions {
    UninstallOptions {
        drain: true,
        may_delete: Deletions::default(),
        ignore_workloads: false,
        deregister: true,
        force: false,
        timeout: MINUTE,
    }
}

pub fn update_to(binary: &str) -> SelfUpdateOptions {
    let source = AgentSource::Binary { location: binary.into(), digest: None };
    SelfUpdateOptions { source, timeout: MINUTE }
}

/// `extra` has more lines under `spec`. Gives the number of changes.
pub async fn init(process: &Process, extra: &str) -> Result<usize> {
    Ok(join::join(process, &samples::config(extra), Intent::Unstated).await?.changes.len())
}

impl Machine {
    pub fn joined() -> Self {
        Self::joined_with("")
    }

    pub fn joined_with(extra: &str) -> Self {
        let machine = Self::new();
        machine.init(extra).unwrap();
        machine.daemon();
        machine.world().take_effects();
        machine
    }

    pub fn init(&self, extra: &str) -> Result<usize> {
        self.run(async |process| init(process, extra).await)
    }

    pub fn upgrade(&self, options: &UpgradeOptions) -> Result<Upgraded> {
        self.run(async |process| upgrade::upgrade(process, options).await)
    }

    pub fn status(&self) -> Health {
        self.run(async |process| repair::run(process, &Caller::ReadOnly).await).health
    }

    pub fn repair(&self) -> Health {
        self.run(async |process| repair::run(process, &Caller::Operator).await).health
    }

    /// One reconcile of the daemon, which restarts if it is told to.
    pub fn daemon(&self) -> Health {
        let caller = Caller::Daemon(Some(Box::new(Ok(self.world().node.clone()))));
        let report = self.run_in_daemon(async |process| repair::run(process, &caller).await);
        if report.restart {
            self.world().start(paths::AGENT_UNIT);
        }
        report.health
    }

    /// The daemon, with somebody else at work beside it.
    pub fn daemon_beside(&self, other: impl AsyncFnOnce(&Process)) {
        let caller = Caller::Daemon(Some(Box::new(Ok(self.world().node.clone()))));
        self.run_in_daemon(async |process| {
            tokio::join!(repair::run(process, &caller), other(process))
        });
    }

    /// The machine comes up again, with nothing left in `/run`.
    pub fn power_cycle(&self) {
        drop(std::fs::remove_dir_all(self.state.path(paths::RUN_DIR)));
        let mut world = self.world();
        world.is_shutting_down = false;
        world.needs_reboot = false;
        world.agent_upgrade_is_started = false;
    }

    pub fn ask(&self, request: &str) {
        self.world().annotations().insert(REQUEST.into(), request.into());
    }

    pub fn progress(&self) -> RolloutProgress {
        RolloutProgress::parse(&self.world().annotations()[PROGRESS]).unwrap()
    }

    /// The node's answer, once it has taken the request away.
    #[track_caller]
    pub fn answer(&self) -> RolloutProgress {
        assert!(!self.world().annotations().contains_key(REQUEST), "{:?}", self.progress());
        self.progress()
    }

    /// The effects since the last call, apart from what the node has said on its Node.
    pub fn take_changes(&self) -> Vec<String> {
        let mut effects = self.world().take_effects();
        effects.retain(|effect| effect != "annotate");
        effects
    }

    pub fn edit_config(&self, extra: &str) {
        std::fs::write(self.state.path(paths::CONFIG), format!("{}{extra}", samples::SSM)).unwrap();
    }

    pub fn config_file(&self) -> String {
        std::fs::read_to_string(self.state.path(paths::CONFIG)).unwrap()
    }

    pub fn kubelet_config(&self) -> String {
        self.world().kubelet_config.clone()
    }

    pub fn delete(&self, path: &str) {
        assert!(self.world().resources.remove(&Id::file(path)).is_some());
    }

    pub fn has_file(&self, path: &str) -> bool {
        self.world().has(&Id::file(path))
    }

    #[track_caller]
    pub fn assert_in_service(&self, version: Version) {
        let health = self.status();
        assert_eq!((&health.drift[..], &health.problems[..]), (&[][..], &[][..]));
        assert_eq!((health.state, health.kubernetes), (State::Joined, Some(version)));
        let world = self.world();
        assert_eq!(world.running_kubelet(), Some(version));
        assert_eq!(Vec::from_iter(&world.stale_units), Vec::<&String>::new());
        assert!(!world.is_cordoned());
    }
}

pub fn problems(health: &Health) -> Vec<&str> {
    health.problems.iter().map(|problem| problem.what.as_str()).collect()
}

pub fn drift(health: &Health) -> Vec<&str> {
    health.drift.iter().map(|step| step.name.as_str()).collect()
}

/// Asserts that the effects that begin with these words came in this order.
#[track_caller]
pub fn assert_in_order(effects: &[String], expected: &[&str]) {
    let mut rest = effects.iter();
    for words in expected {
        assert!(
            rest.any(|effect| effect.starts_with(words)),
            "no `{words}` in its turn: {effects:#?}"
        );
    }
}
