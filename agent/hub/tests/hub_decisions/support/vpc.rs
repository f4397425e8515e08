//! A VPC's route tables, as each hub's interface sees them.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use aws::ec2::{RouteTable, VpcRoute, Write};
use model::{Problem, Result};
use nodegraft_hub::gateway::{OverlayRoute, Vpc};
use tokio::time::{Instant, sleep};

const LATENCY: Duration = Duration::from_millis(30);

#[derive(Clone)]
pub struct FakeVpc {
    interface: String,
    state: Rc<RefCell<VpcState>>,
}

#[derive(Default)]
pub struct VpcState {
    pub tables: Vec<RouteTable>,
    /// The interfaces whose source/destination check is on.
    pub checked: BTreeSet<String>,
    /// The interfaces whose hubs may not write.
    pub forbidden: BTreeSet<String>,
    /// Those that took effect, with the interface that they point at.
    pub writes: Vec<(Write, String)>,
    pub dry_runs: Vec<(Write, String)>,
    pub describes: Vec<Instant>,
}

/// A route of a VPN gateway is a propagated one.
pub fn route(destination: &str, target: &str) -> VpcRoute {
    let destination = destination.parse().unwrap();
    VpcRoute {
        destination,
        target: target.into(),
        propagated: target.starts_with("vgw"),
        is_blackhole: false,
    }
}

fn refused(code: &str) -> Problem {
    Problem::new("EC2 refused the call", code, "None.")
}

impl FakeVpc {
    pub fn new(table_ids: &[&str]) -> Self {
        let tables =
            table_ids.iter().map(|&id| RouteTable { id: id.into(), ..RouteTable::default() });
        let state = VpcState { tables: tables.collect(), ..VpcState::default() };
        Self { interface: String::new(), state: Rc::new(RefCell::new(state)) }
    }

    pub fn seen_from(&self, interface: &str) -> Self {
        Self { interface: interface.into(), state: self.state.clone() }
    }

    pub fn state(&self) -> RefMut<'_, VpcState> {
        self.state.borrow_mut()
    }

    /// Of every route in every table.
    pub fn targets(&self) -> Vec<String> {
        let state = self.state();
        let routes = state.tables.iter().flat_map(|table| &table.routes);
        routes.map(|route| route.target.clone()).collect()
    }
}

impl Vpc for FakeVpc {
    fn region(&self) -> &str {
        "us-west-2"
    }

    async fn interface(&self) -> Result<&str> {
        Ok(&self.interface)
    }

    async fn has_source_destination_check(&self) -> Result<bool> {
        Ok(self.state().checked.contains(&self.interface))
    }

    async fn route_tables(&self, ids: &[String]) -> Result<Vec<RouteTable>> {
        self.state().describes.push(Instant::now());
        sleep(LATENCY).await;
        Ok(self.state().tables.iter().filter(|table| ids.contains(&table.id)).cloned().collect())
    }

    async fn write_route(&self, write: Write, wanted: &OverlayRoute, dry_run: bool) -> Result<()> {
        sleep(LATENCY).await;
        let mut state = self.state();
        if state.forbidden.contains(&self.interface) {
            return Err(refused("UnauthorizedOperation"));
        }
        if dry_run {
            state.dry_runs.push((write, wanted.table.clone()));
            return Ok(());
        }
        let table = state.tables.iter_mut().find(|table| table.id == wanted.table).unwrap();
        let is_same = |route: &VpcRoute| route.destination == wanted.cidr && !route.propagated;
        let new = route(&wanted.cidr.to_string(), &self.interface);
        match (write, table.routes.iter().position(is_same)) {
            (Write::Create, None) => table.routes.push(new),
            (Write::Replace, Some(index)) => table.routes[index] = new,
            (Write::Create, Some(_)) => return Err(refused("RouteAlreadyExists")),
            (Write::Replace, None) => return Err(refused("InvalidRoute.NotFound")),
        }
        state.writes.push((write, self.interface.clone()));
        Ok(())
    }
}
