//! Starts the service's parts, and answers on its socket.

use std::cell::RefCell;
use std::os::unix::net::UnixListener;
use std::path::Path;

use artifacts::files::{self, Explain};
use model::firewall::{FirewallSettings, allow};
use model::node_class::{NODE_GROUPS, POD_GROUPS};
use model::{Problem, Result, paths};
use netpol::nftables::Endpoint;
use netpol::policy::Direction;
use netpol::rules::{Access, Rules};
use serde_json::{Value, json};

use crate::control::{HubLink, PodStatus, Request, Status};
use crate::denials::{self, Denials};
use crate::enforcer::Enforcer;
use crate::host_services::ServiceScanner;
use crate::refusals::{self, Refusals};
use crate::scan::Scanner;
use crate::state::FirewallState;
use crate::{hub, pods, settings, unverified};

struct Service<'a> {
    state: &'a FirewallState,
    enforcer: Enforcer<'a>,
    denials: RefCell<Denials>,
    refusals: RefCell<Refusals>,
    settings_failure: Option<Problem>,
}

/// `ready` is called once the saved rules are in force. It does not wait for a hub.
pub async fn run(ready: impl FnOnce()) -> Result<()> {
    host::accounts::require_root("firewall-service")?;
    let saved =
        settings::saved().map_err(|problem| problem.during("the host and its pods are closed"));
    let settings_failure = saved.as_ref().err().cloned();
    let state = FirewallState::load(saved.unwrap_or_else(|_| FirewallSettings::closed()));
    let stop = artifacts::signals::stop_requested()?;
    let mut scanner = Scanner::after_first_scan(&state)?;
    let mut service_scanner = ServiceScanner::after_first_scan(&state);
    let enforcer = Enforcer::new(&state).await?;
    // With rules that the kernel refuses no pod starts, and the service stays to take better ones.
    let _ = enforcer.sync().await;

    let path = Path::new(paths::FIREWALL_SOCKET);
    files::remove(path)?;
    let socket = UnixListener::bind(path).or_explain("listen on", path)?;
    ready();

    let service = Service {
        state: &state,
        enforcer,
        denials: RefCell::default(),
        refusals: RefCell::default(),
        settings_failure,
    };
    tokio::select! {
        result = service.enforcer.run() => result,
        result = overlay::control::serve(socket, |request| service.answer(request)) => result,
        never = hub::stay_connected(&state) => never,
        never = scanner.run() => never,
        never = denials::count(&state, &service.denials) => never,
        never = refusals::count(&service.refusals) => never,
        never = service_scanner.run() => never,
        never = unverified::forget_ended(&state) => never,
        never = state.save_what_is_due() => never,
        () = stop => {
            state.save_rules();
            Ok(())
        }
    }
}

impl Service<'_> {
    async fn answer(&self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Status => json!(self.status()),
            Request::Reserve { pod, cidr } => json!(pods::reserve(self.state, &pod, cidr).await?),
            Request::Connect { pod, address, sandbox } => {
                pods::connect(self.state, &self.enforcer, pod, address, sandbox).await?;
                Value::Null
            }
            Request::Disconnect { sandbox: id } => {
                self.state.change_leases(|leases| leases.disconnect(|sandbox| sandbox.id == id));
                Value::Null
            }
        })
    }

    fn status(&self) -> Status {
        let rules = self.state.rules.borrow();
        let leases = self.state.leases.borrow();
        let denials = self.denials.borrow();
        let oversized = rules.policies.iter().filter(|(_, policy)| policy.is_oversized);
        let pods = leases.endpoints().into_iter().filter(|each| !each.pod.is_self_test());
        Status {
            hub: self.state.hub.borrow().clone(),
            has_rules: self.state.has_rules.get(),
            rules_are_unknown: rules.are_unknown,
            failure: self.enforcer.failure(),
            pods: pods.map(|pod| pod_status(&pod, &rules)).collect(),
            unidentified_pods: if rules.restrict_anything() {
                self.state.unidentified_pods.borrow().clone()
            } else {
                Vec::new()
            },
            oversized_policies: oversized.map(|(name, _)| name.clone()).collect(),
            denied: denials.packets.clone(),
            denials: denials.flows.to_vec(),
            default_deny: rules.default_deny,
            unmatched_selectors: self.unmatched_selectors(&rules),
            host_failure: self.settings_failure.clone().or(self
                .state
                .listener_failure
                .borrow()
                .clone()),
            refused: self.refusals.borrow().packets,
            refusals: self.refusals.borrow().flows.to_vec(),
        }
    }

    /// A node that has only just joined has yet to hear of the groups.
    fn unmatched_selectors(&self, rules: &Rules) -> Vec<String> {
        if !self.state.has_rules.get() && *self.state.hub.borrow() == HubLink::Connecting {
            return Vec::new();
        }
        let settings = &self.state.settings;
        let selectors = [(NODE_GROUPS, &settings.node_groups), (POD_GROUPS, &settings.pod_groups)];
        let unmatched = selectors.into_iter().filter(|(_, terms)| {
            !terms.is_empty() && allow::selected(&rules.security_groups, terms).next().is_none()
        });
        unmatched.map(|(name, _)| name.to_owned()).collect()
    }
}

fn pod_status(&Endpoint { pod, address, .. }: &Endpoint, rules: &Rules) -> PodStatus {
    let isolation = |direction| match rules.access(pod, address, direction) {
        Access::Open => None,
        Access::Isolated(policies) => Some((direction, policies.into_iter().cloned().collect())),
    };
    let isolated_by = Direction::ALL.into_iter().filter_map(isolation).collect();
    PodStatus { name: pod.name.clone(), address, isolated_by }
}
