//! The configuration that is saved on this machine, with the flags beside it.

use artifacts::{files, store};
use model::config::{
    self, Config, GroupSettings, Management, Overrides, ParsedConfig, SavedConfig,
};
use model::ledger::Ledger;
use model::upgrade::Pins;
use model::{ErrorKind, Problem, Result, Secret, paths};

use super::dir::StateDir;

fn parse(bytes: &[u8], flags: Option<&Overrides>, group: Option<&GroupSettings>) -> Result<Config> {
    let config = accept(config::read_saved(bytes, flags), format!("{} is invalid", paths::CONFIG))?;
    with_group(config, group)
}

/// The node's own settings over those of its NodeGroup.
pub fn with_group(config: Config, group: Option<&GroupSettings>) -> Result<Config> {
    if config.group.as_ref() == group {
        return Ok(config);
    }
    let what = "the node's configuration does not go with the settings of its NodeGroup";
    accept(config.with_group(group), what.into())
        .map_err(|problem| problem.fixed_by("Correct one of the two."))
}

fn accept(reading: ParsedConfig, what: String) -> Result<Config> {
    reading.config.ok_or_else(|| {
        let mistakes: Vec<_> = reading.errors.iter().take(3).map(ToString::to_string).collect();
        Problem::new(
            what,
            mistakes.join("\n").trim_end_matches('.'),
            "Correct it. `nodegraft config check` lists every mistake.",
        )
        .with_kind(ErrorKind::InvalidConfig)
    })
}

/// The last configuration that worked.
pub fn last_known_good(ledger: &Ledger) -> Option<Config> {
    let last = ledger.last_known_good.as_ref()?;
    parse(last.config.expose().as_bytes(), last.flags.as_ref(), last.group.as_ref()).ok()
}

pub fn of_pins(pins: &Pins) -> Result<Config> {
    parse(pins.config.expose().as_bytes(), pins.flags.as_ref(), pins.group.as_ref())
}

impl StateDir {
    /// `None` also for a damaged file, which repair writes again from the ledger.
    pub fn flags_file(&self) -> Option<Overrides> {
        store::load(&self.path(Overrides::PATH), Overrides::FORMAT).ok()?
    }

    fn flags(&self) -> Option<Overrides> {
        self.flags_file().or_else(|| self.ledger().ok()?.last_known_good?.flags)
    }

    fn config_bytes(&self) -> Result<Option<Vec<u8>>> {
        let path = self.path(paths::CONFIG);
        if path.is_file() { files::read(&path) } else { Ok(None) }
    }

    /// The configuration as its file has it now, if there is one.
    pub fn config_file(&self) -> Result<Option<Config>> {
        let flags = self.flags();
        let group = self.group_settings();
        self.config_bytes()?.map(|bytes| parse(&bytes, flags.as_ref(), group.as_ref())).transpose()
    }

    /// Those that are in force.
    pub fn group_settings(&self) -> Option<GroupSettings> {
        self.ledger().ok()?.last_known_good?.group
    }

    /// An edit that opts out counts at once, even while it waits for a drain.
    pub fn management(&self, in_force: &Config) -> Management {
        match self.config_file() {
            Ok(Some(edited)) if edited.management == Management::Local => Management::Local,
            _ => in_force.management,
        }
    }

    pub fn config_in_force(&self) -> Option<Config> {
        last_known_good(&self.ledger().ok()?)
    }

    /// What a command with a new configuration or new flags builds on. A file that an uninstall has
    /// left behind is none of that.
    pub fn earlier_settings(&self) -> SavedConfig {
        if self.ledger().is_ok_and(|ledger| ledger.goal.is_none()) {
            return SavedConfig { text: None, flags: self.flags_file() };
        }
        let text = match self.config_bytes() {
            Ok(Some(bytes)) => Some(Secret::new(model::text::decode(&bytes))),
            _ => self.ledger().ok().and_then(|ledger| Some(ledger.last_known_good?.config)),
        };
        SavedConfig { text, flags: self.flags() }
    }
}
