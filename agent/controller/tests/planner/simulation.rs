//! Random fleets, edits, outages, lies and crashes of the controller. Each turn that begins is checked
//! against the rules, and once all is calm every node must become current.

use std::collections::BTreeSet;

use cluster::node_groups::{NodeGroupStatus, READY, TurnRecord};
use fastrand::Rng;
use model::group::DO_NOT_DISRUPT;
use model::rollout::{PROGRESS, REQUEST, RolloutPhase};
use nodegraft_controller::node::{Node, Readiness};
use nodegraft_controller::plan::stray_notices;
use serde_json::json;

use crate::world::{World, budget, max_pods};

const GROUPS: [&str; 2] = ["shops", "tills"];
const SEEDS: u64 = 40;
const STEPS: usize = 250;

struct Simulation {
    world: World,
    random: Rng,
    names: Vec<String>,
    /// By the simulation's own account, for each group.
    accounts: [Account; 2],
    turns_checked: usize,
    turns_beside_others: usize,
}

#[derive(Default)]
struct Account {
    limit: usize,
    /// A node has reached the present goal since the last failure.
    is_proven: bool,
    /// A node has failed since the last edit.
    is_stopped: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let (mut world, mut random) = (World::empty(), Rng::with_seed(seed));
        let names = Vec::from_iter((0..random.usize(4..14)).map(|index| format!("n{index}")));
        for name in &names {
            world.add_node(name, GROUPS[usize::from(random.u8(..4) == 0)]);
            world.set_zone(&[name], ["", "a", "b", "c"][random.usize(..4)]);
        }
        let accounts = GROUPS.map(|group| {
            let limit = random.usize(1..5);
            world.add_group(group);
            world.edit_group(group, budget(&limit.to_string()));
            Account { limit, ..Account::default() }
        });
        Self { world, random, names, accounts, turns_checked: 0, turns_beside_others: 0 }
    }

    /// The controller may die between a status and its notices, and nodes may act in between.
    fn controller_pass(&mut self, is_calm: bool) {
        for (index, group) in GROUPS.into_iter().enumerate() {
            let before = self.world.cluster.groups[group].status.clone();
            self.note_outcomes(index);
            let notices = self.world.write_status(group);
            self.check(index, &before);
            if !is_calm {
                match self.random.u8(..10) {
                    0 => return,
                    1 => self.nodes_act(false),
                    _ => {}
                }
            }
            self.world.write_notices(notices);
        }
        self.world.write_notices(stray_notices(&self.world.cluster));
    }

    fn note_outcomes(&mut self, index: usize) {
        let group = &self.world.cluster.groups[GROUPS[index]];
        let (account, revision) = (&mut self.accounts[index], group.revision());
        for turn in group.status.turns.iter().filter(|turn| turn.revision == revision) {
            let is_skipped = group.spec.skip_nodes.contains(&turn.node);
            match self.world.node(&turn.node).answer_to(&turn.id).map(|answer| &answer.phase) {
                Some(RolloutPhase::Failed) if !is_skipped => account.is_stopped = true,
                Some(RolloutPhase::Upgraded) => account.is_proven = true,
                _ => {}
            }
        }
        account.is_proven &= !account.is_stopped;
    }

    fn check(&mut self, index: usize, before: &NodeGroupStatus) {
        let (cluster, account) = (&self.world.cluster, &self.accounts[index]);
        let group = &cluster.groups[GROUPS[index]];
        let status = &group.status;
        let sum: usize = status.counts.by_state().iter().map(|(_, count)| count).sum();
        assert_eq!(sum, status.counts.nodes);

        let all_turns = Vec::from_iter(cluster.groups.values().flat_map(|it| &it.status.turns));
        let in_turn: BTreeSet<_> = all_turns.iter().map(|turn| &turn.node).collect();
        assert_eq!(in_turn.len(), all_turns.len(), "a node has two turns");
        let is_member = |node: &&Node| {
            node.labels["fleet"] == group.name() && !group.spec.skip_nodes.contains(&node.name)
        };
        let members = Vec::from_iter(cluster.nodes.values().filter(is_member));
        if status.is(READY) {
            let wanted = group.goal().unwrap().settings.map(|settings| settings.digest());
            let is_current = |node: &&Node| node.state.as_ref().unwrap().settings == wanted;
            assert!(members.iter().all(|node| node.is_offline() || is_current(node)));
        }

        let is_new = |turn: &&TurnRecord| before.turns.iter().all(|old| old.id != turn.id);
        for turn in status.turns.iter().filter(is_new) {
            let node = &cluster.nodes[&turn.node];
            assert!(!group.spec.paused && !account.is_stopped);
            assert!(
                is_member(&node) && !node.is_offline() && !node.is_busy() && !node.do_not_disrupt
            );
            let of_this_goal = status.turns.iter().filter(|other| other.revision == turn.revision);
            assert!(account.is_proven || of_this_goal.count() == 1, "one node goes first");
            assert!(status.turns.len() <= account.limit);
            if node.readiness == Readiness::Ready {
                let is_out =
                    |other: &&&Node| other.readiness == Readiness::NotReady || other.is_at_work();
                let out = members.iter().filter(is_out).map(|other| &other.name);
                let out: BTreeSet<_> = out.chain(status.turns.iter().map(|it| &it.node)).collect();
                assert!(out.len() <= account.limit, "{out:?} exceed the budget");

                let is_neighbour =
                    |other: &&Node| other.zone() == node.zone() && !other.is_offline();
                let zone = Vec::from_iter(cluster.nodes.values().filter(is_neighbour));
                let serves = |other: &&Node| {
                    other.readiness == Readiness::Ready
                        && !other.is_busy()
                        && !in_turn.contains(&other.name)
                };
                assert!(node.zone().is_none() || zone.len() < 2 || zone.iter().any(serves));
            }
            self.turns_checked += 1;
            self.turns_beside_others += usize::from(status.turns.len() > 1);
        }
    }

    fn nodes_act(&mut self, is_calm: bool) {
        for name in &self.names {
            let node = self.world.node(name);
            if node.is_offline() || !node.is_busy() || (!is_calm && self.random.bool()) {
                continue;
            }
            let is_backed = node.notice().is_some_and(|notice| {
                let group = &self.world.cluster.groups[&notice.group];
                let mut turns = group.status.turns.iter();
                turns.any(|it| {
                    it.node == *name && it.id == notice.id && it.revision == group.revision()
                })
            });
            let dice = if is_calm { u8::MAX } else { self.random.u8(..30) };
            match dice {
                _ if !is_backed => self.world.answer(name, "cancelled", ""),
                _ if !node.is_at_work() => self.world.answer(name, "draining", ""),
                0 => self.world.answer(name, "failed", "it broke"),
                1..4 => self.world.answer(name, "blocked", "a budget"),
                4 => self.world.answer(name, "unchanged", "a lie"),
                5 => self.world.answer(name, "unheard-of", "\u{1b}"),
                _ => self.world.succeed(name),
            }
        }
    }

    fn edit(&mut self, index: usize, keys: serde_json::Value) {
        let revision = self.world.cluster.groups[GROUPS[index]].revision();
        self.world.edit_group(GROUPS[index], keys);
        let account = &mut self.accounts[index];
        account.is_stopped = false;
        account.is_proven &= revision == self.world.cluster.groups[GROUPS[index]].revision();
    }

    fn disturb(&mut self, step: usize) {
        let name = &self.names[self.random.usize(..self.names.len())].clone();
        let index = self.random.usize(..2);
        let rarely = self.random.u8(..4) == 0;
        match self.random.u8(..40) {
            0..3 => self.world.set_ready(name, "Unknown"),
            3 => self.world.set_ready(name, "False"),
            4..16 => self.world.set_ready(name, "True"),
            16 | 17 => self.edit(index, max_pods(100 + u32::try_from(step).unwrap())),
            18 | 19 => self.edit(index, json!({"paused": rarely})),
            20 => self.edit(index, json!({"skipNodes": [name]})),
            21 => self.world.label(name, "fleet", GROUPS[index]),
            22 => self.world.annotate(name, DO_NOT_DISRUPT, rarely.then_some("true")),
            23 => self.world.annotate(name, PROGRESS, Some("{\"phase\": 7")),
            24 => self.world.annotate(name, REQUEST, Some(r#"{"group":"shops","id":"forged"}"#)),
            25 => self.world.wait(200),
            _ => self.world.wait(5),
        }
    }

    fn calm_down(&mut self) {
        for name in &self.names {
            self.world.set_ready(name, "True");
            self.world.annotate(name, DO_NOT_DISRUPT, None);
        }
        // An outcome from before may yet stop the rollout, and need a further edit.
        for _ in 0..2 {
            (0..2).for_each(|index| self.edit(index, json!({"paused": false, "skipNodes": []})));
            for _ in 0..3 * self.names.len() {
                self.controller_pass(true);
                self.nodes_act(true);
                self.world.wait(60);
            }
        }
    }
}

#[test]
fn no_turn_breaks_a_rule_and_every_fleet_ends_current() {
    let (mut checked, mut beside_others) = (0, 0);
    for seed in 0..SEEDS {
        let run = move || {
            let mut simulation = Simulation::new(seed);
            for step in 0..STEPS {
                simulation.disturb(step);
                simulation.controller_pass(false);
                simulation.nodes_act(false);
            }
            simulation.calm_down();
            for group in simulation.world.cluster.groups.values() {
                let counts = group.status.counts;
                assert!(
                    group.status.is(READY) && counts.current == counts.nodes,
                    "{:#?}",
                    group.status
                );
            }
            (simulation.turns_checked, simulation.turns_beside_others)
        };
        let counted =
            std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("with the seed {seed}"));
        checked += counted.0;
        beside_others += counted.1;
    }
    assert!(checked > 500 && beside_others > 100, "{checked} turns, {beside_others} beside others");
}
