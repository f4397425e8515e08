//! firewalld keeps running and saved rules apart. Our ports are rich rules in both, with a priority of
//! their own. So they merge with none of the owner's, and come after the owner's denials.

use std::collections::BTreeSet;

use model::Result;
use model::firewall::allow::PortRange;
use tokio::sync::Mutex;

use super::firewall_cmd::{command, undo_reload};
use super::firewalld_direct::DirectRulesAndIpsets;
use crate::process::{self, Command};

/// The ledger stores these names.
const RUNNING: &str = "running";
const SAVED: &str = "saved";
const OWN_ZONE: &str = "nodegraft";
const FIX: &str = "Check `journalctl -u firewalld`, then run the command again.";

/// A reload would undo a change that is made meanwhile.
static LOCK: Mutex<()> = Mutex::const_new(());

pub(super) async fn is_running() -> bool {
    process::find("firewall-cmd").is_some()
        && command(&["--state"]).answer().await.is_some_and(|text| text.starts_with("running"))
}

fn in_both_scopes(options: &[&str]) -> [Command; 2] {
    [command(options), command(&[&["--permanent"], options].concat())]
}

/// Each with its scope. firewalld may have been stopped or removed since the rule was added.
async fn undoing(options: &[&str]) -> Vec<(&'static str, Command)> {
    if is_running().await {
        [RUNNING, SAVED].into_iter().zip(in_both_scopes(options)).collect()
    } else if process::find("firewall-offline-cmd").is_some() {
        vec![(SAVED, Command::new("firewall-offline-cmd", options))]
    } else {
        Vec::new()
    }
}

fn rich_rule(ports: PortRange) -> String {
    let numbers = ports.numbers('-');
    format!(r#"rule priority="32000" port port="{numbers}" protocol="{}" accept"#, ports.transport)
}

/// Those of the default zone, running and saved.
pub struct RichRules([String; 2]);

impl RichRules {
    pub async fn list() -> Result<Self> {
        let [running, saved] = in_both_scopes(&["--list-rich-rules"])
            .map(|listing| listing.read("cannot list the rules of firewalld", FIX));
        Ok(Self(tokio::try_join!(running, saved)?.into()))
    }

    pub fn open(&self, ports: PortRange) -> bool {
        self.0.iter().all(|listing| listing.contains(&rich_rule(ports)))
    }
}

pub async fn open(ports: PortRange) -> Result<()> {
    let _lock = LOCK.lock().await;
    for command in in_both_scopes(&[&format!("--add-rich-rule={}", rich_rule(ports))]) {
        command.run(format!("cannot open {ports} in firewalld"), FIX).await?;
    }
    Ok(())
}

pub async fn close(ports: PortRange) -> Result<()> {
    let _lock = LOCK.lock().await;
    for (_, command) in undoing(&[&format!("--remove-rich-rule={}", rich_rule(ports))]).await {
        command.run(format!("cannot close {ports} in firewalld"), FIX).await?;
    }
    Ok(())
}

/// For a port that release 0.1 has added. It has `absorbed` those of the owner's that it overlaps, which
/// are each given after their scope.
pub async fn remove_port(ports: PortRange, absorbed: &[String]) -> Result<()> {
    let _lock = LOCK.lock().await;
    let mut commands = undoing(&[&format!("--remove-port={ports}")]).await;
    for (had, theirs) in absorbed.iter().filter_map(|line| line.split_once(' ')) {
        let returns = undoing(&[&format!("--add-port={theirs}")]).await;
        commands.extend(returns.into_iter().filter(|(scope, _)| *scope == had));
    }
    for (_, command) in commands {
        command.run(format!("cannot close {ports} in firewalld"), FIX).await?;
    }
    Ok(())
}

/// For a `member` like `interface=graft0` that release 0.1 has put into the zone `trusted`. It stays in
/// the scope that `had` it before.
pub async fn distrust(member: &str, had: Option<&str>) -> Result<()> {
    let _lock = LOCK.lock().await;
    let queries = undoing(&["--zone=trusted", &format!("--query-{member}")]).await;
    let removals = undoing(&["--zone=trusted", &format!("--remove-{member}")]).await;
    for ((scope, query), (_, removal)) in queries.into_iter().zip(removals) {
        if had != Some(scope) && query.answer().await.is_some() {
            removal
                .run(format!("cannot take {member} out of firewalld's zone trusted"), FIX)
                .await?;
        }
    }
    Ok(())
}

/// One thing that a zone has: the zone, and what follows `--add-` to give it that.
type Setting = (String, String);

/// From what `--list-all-zones` prints.
fn settings(listing: &str) -> BTreeSet<Setting> {
    let mut settings = BTreeSet::new();
    let mut zone = "";
    let mut key = "";
    for line in listing.lines() {
        let values: Vec<&str> = if let Some(rule) = line.strip_prefix('\t') {
            vec![rule.trim()]
        } else if let Some((name, values)) =
            line.strip_prefix("  ").and_then(|line| line.split_once(':'))
        {
            key = name;
            values.split_whitespace().collect()
        } else {
            zone = line.split_whitespace().next().unwrap_or(zone);
            continue;
        };
        for value in values.into_iter().filter(|value| !value.is_empty() && zone != OWN_ZONE) {
            let option = match (key, key.strip_suffix('s')) {
                // A reload leaves them where they are.
                ("interfaces", _) => continue,
                (_, Some(singular)) => format!("{}={value}", singular.replace(' ', "-")),
                (_, None) if value == "yes" => key.to_owned(),
                (_, None) => continue,
            };
            settings.insert((zone.to_owned(), option));
        }
    }
    settings
}

/// A new zone or policy takes a reload, which also makes the saved rules the running ones. That could
/// close the port that somebody is logged in by, or open one, so firewalld gets back what it had.
pub async fn reload() -> Result<()> {
    let _lock = LOCK.lock().await;
    let list = || command(&["--list-all-zones"]).read("cannot list the zones of firewalld", FIX);
    let before = settings(&list().await?);
    let direct = DirectRulesAndIpsets::read().await;
    command(&["--reload"]).run("cannot reload firewalld", FIX).await?;
    direct.restore().await;
    let after = settings(&list().await?);
    for (verb, changed) in
        [("remove", after.difference(&before)), ("add", before.difference(&after))]
    {
        for (zone, option) in changed {
            let undo = command(&[&format!("--zone={zone}"), &format!("--{verb}-{option}")]);
            undo_reload(undo, &format!("{option} in firewalld's zone {zone}")).await;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_setting_of_a_zone_has_its_option() {
        let listing = "nodegraft (active)\n  services: ssh\n\npublic (default, active)\n  target: default\n  \
            interfaces: eth0\n  sources: fd00::/8\n  ports: 22/tcp 53/udp\n  forward: yes\n  masquerade: no\n  \
            forward-ports: \n\tport=1:proto=tcp:toport=2:toaddr=\n  rich rules: \n\trule protocol value=\"gre\" drop\n";
        let settings = super::settings(listing);
        assert!(settings.iter().all(|(zone, _)| zone == "public"));
        assert_eq!(
            Vec::from_iter(settings.iter().map(|(_, option)| option)),
            [
                "forward",
                "forward-port=port=1:proto=tcp:toport=2:toaddr=",
                "port=22/tcp",
                "port=53/udp",
                "rich-rule=rule protocol value=\"gre\" drop",
                "source=fd00::/8"
            ]
        );
    }
}
