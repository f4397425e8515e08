//! Our rules in ufw and firewalld, and those that release 0.1 has left there.

use host::firewall::firewalld::{self, RichRules};
use host::firewall::ufw::{self, Author, UfwRules};
use model::Result;
use model::facts::Firewall;
use model::firewall::allow::PortRange;
use model::ledger::Prior;
use model::resource::{Id, Observed, Resource};
use tokio::sync::OnceCell;

use super::context::HostContext;

/// The firewalls' tools are slow to start, so each is asked once.
#[derive(Default)]
pub struct Listing {
    ufw: OnceCell<UfwRules>,
    firewalld: OnceCell<RichRules>,
}

impl Listing {
    pub async fn observe(
        &self,
        context: &HostContext,
        id: &Id,
        firewall: Firewall,
        ports: PortRange,
    ) -> Result<Observed> {
        Ok(Observed::present_if(match firewall {
            Firewall::Firewalld => {
                self.firewalld.get_or_try_init(RichRules::list).await?.open(ports)
            }
            Firewall::Ufw => match self.ufw.get_or_try_init(UfwRules::list).await?.author(ports) {
                Some(Author::Owner) => true,
                // Without an entry it is release 0.1's, and is about to go.
                Some(Author::Nodegraft) => context.entry(id).is_some(),
                None => false,
            },
        }))
    }
}

pub async fn apply(
    context: &HostContext,
    resource: &Resource,
    firewall: Firewall,
    ports: PortRange,
) -> Result<()> {
    context.claim(resource, Prior::Absent).await?;
    match firewall {
        Firewall::Ufw => ufw::open(ports).await,
        Firewall::Firewalld => firewalld::open(ports).await,
    }
}

/// From a name like `ufw/53/udp`.
fn parse(name: &str) -> Option<(Firewall, PortRange)> {
    let (tool, ports) = name.split_once('/')?;
    let firewall =
        [Firewall::Ufw, Firewall::Firewalld].into_iter().find(|known| known.name() == tool)?;
    Some((firewall, ports.parse().ok()?))
}

pub async fn revert(name: &str) -> Result<()> {
    match parse(name) {
        Some((Firewall::Ufw, ports)) => ufw::close(ports, None).await,
        Some((Firewall::Firewalld, ports)) => firewalld::close(ports).await,
        None => Ok(()),
    }
}

pub async fn revert_port(name: &str, prior: &Prior) -> Result<()> {
    let displaced = match prior {
        Prior::FirewallRules { displaced } => &displaced[..],
        _ => &[],
    };
    match parse(name) {
        Some((Firewall::Ufw, ports)) => {
            ufw::close(ports, displaced.first().map(String::as_str)).await
        }
        Some((Firewall::Firewalld, ports)) => firewalld::remove_port(ports, displaced).await,
        None => Ok(()),
    }
}

pub async fn revert_trust(member: &str, prior: &Prior) -> Result<()> {
    let scope = match prior {
        Prior::Trusted { scope } => Some(scope.as_str()),
        _ => None,
    };
    firewalld::distrust(member, scope).await
}
