//! Opens ports in ufw and firewalld.

use model::Result;
use model::facts::Firewall;
use tokio::sync::Mutex;

use crate::process::{self, Command};

/// ufw's commands read, change and write one file of rules.
static TURN: Mutex<()> = Mutex::const_new(());

pub async fn running() -> Option<Firewall> {
    let says = async |program, argument, expected| {
        process::find(program).is_some()
            && Command::new(program, [argument])
                .answer()
                .await
                .is_some_and(|text| text.starts_with(expected))
    };
    if says("firewall-cmd", "--state", "running").await {
        return Some(Firewall::Firewalld);
    }
    says("ufw", "status", "Status: active").await.then_some(Firewall::Ufw)
}

fn ufw_rule(ports: &str) -> String {
    ports.replace('-', ":")
}

/// firewalld keeps running and saved rules apart. Both are set, since a reload would drop the rules
/// that others have added at run time.
fn firewalld_commands(verb: &str, ports: &str) -> [Command; 2] {
    let rule = format!("--{verb}-port={ports}");
    [Command::new("firewall-cmd", [&rule]), Command::new("firewall-cmd", ["--permanent", &rule])]
}

pub async fn is_open(firewall: Firewall, ports: &str) -> bool {
    match firewall {
        Firewall::Ufw => {
            let rule = ufw_rule(ports);
            let allows = |line: &str| line.split_whitespace().take(3).eq(["ufw", "allow", &rule]);
            Command::new("ufw", ["show", "added"])
                .answer()
                .await
                .is_some_and(|list| list.lines().any(allows))
        }
        Firewall::Firewalld => {
            let [now, saved] = firewalld_commands("query", ports);
            let (now, saved) = tokio::join!(now.answer(), saved.answer());
            now.and(saved).is_some()
        }
    }
}

pub async fn open(firewall: Firewall, ports: &str) -> Result<()> {
    let _turn = TURN.lock().await;
    let commands = match firewall {
        Firewall::Ufw => {
            vec![Command::new("ufw", ["allow", &ufw_rule(ports), "comment", "nodegraft"])]
        }
        Firewall::Firewalld => firewalld_commands("add", ports).into(),
    };
    for command in commands {
        let what = format!("cannot open {ports} in {}", firewall.name());
        command.run(what, "Open it by hand, then run the command again.").await?;
    }
    Ok(())
}
