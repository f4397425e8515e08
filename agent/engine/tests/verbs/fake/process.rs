//! Runs a command as a process of its own, which can be killed between any two effects.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use model::ledger::Ledger;
use nodegraft_engine::state::StateDir;
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::world::World;

pub struct Machine {
    _root: TempDir,
    pub state: StateDir,
    world: Rc<RefCell<World>>,
    /// The next process is killed after this many steps.
    fuse: Cell<Option<usize>>,
}

#[derive(Clone)]
pub struct Process {
    pub(super) state: StateDir,
    pub(super) in_daemon: bool,
    pub(super) began: Instant,
    world: Rc<RefCell<World>>,
    steps_left: Rc<Cell<Option<usize>>>,
    killed: Rc<Notify>,
}

impl Machine {
    pub fn new() -> Self {
        // The ledger is synced to its disk at each step, which in memory costs nothing.
        let root = tempfile::tempdir_in("/dev/shm").unwrap();
        let state = StateDir::under(root.path());
        Self { _root: root, state, world: Rc::default(), fuse: Cell::new(None) }
    }

    /// Another machine in the very same state.
    pub fn copy(&self) -> Self {
        let copy = Self::new();
        *copy.world() = self.world().clone();
        let copied = std::process::Command::new("cp")
            .args(["--archive", "--no-target-directory"])
            .args([self.state.path("/"), copy.state.path("/")])
            .status();
        assert!(copied.unwrap().success());
        copy
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn ledger(&self) -> Ledger {
        self.state.ledger().unwrap()
    }

    pub fn wait(&self, time: Duration) {
        self.world().now += time;
    }

    pub fn run<T>(&self, command: impl AsyncFnOnce(&Process) -> T) -> T {
        self.spawn(false, command).unwrap()
    }

    pub fn run_in_daemon<T>(&self, command: impl AsyncFnOnce(&Process) -> T) -> T {
        self.spawn(true, command).unwrap()
    }

    /// Says whether it was killed, and had not ended by then.
    pub fn kill_after<T>(&self, steps: usize, command: impl AsyncFnOnce(&Process) -> T) -> bool {
        self.fuse.set(Some(steps));
        self.spawn(false, command).is_none()
    }

    /// Kills it as soon as it has had an effect that begins with these words.
    pub fn kill_at<T>(&self, effect: &str, command: impl AsyncFn(&Process) -> T) {
        let earlier = self.world().effects.len();
        let has_happened = |machine: &Self| {
            machine.world().effects[earlier..].iter().any(|made| made.starts_with(effect))
        };
        let reaches_it = |&steps: &usize| {
            let trial = self.copy();
            assert!(trial.kill_after(steps, &command), "it ends without `{effect}`");
            has_happened(&trial)
        };
        assert!(self.kill_after((0..).find(reaches_it).unwrap(), &command));
        assert!(has_happened(self));
    }

    /// Each has a runtime of its own, whose end waits for the writes that a kill has left behind.
    fn spawn<T>(&self, in_daemon: bool, command: impl AsyncFnOnce(&Process) -> T) -> Option<T> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap().block_on(async {
            let process = Process {
                state: self.state.clone(),
                in_daemon,
                began: Instant::now(),
                world: self.world.clone(),
                steps_left: Cell::new(self.fuse.take()).into(),
                killed: Rc::default(),
            };
            let outcome = tokio::select! {
                biased;
                () = process.killed.notified() => None,
                outcome = Box::pin(command(&process)) => Some(outcome),
            };
            self.wait(process.began.elapsed());
            outcome
        })
    }
}

impl Process {
    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    /// The process may die just before the effect, and just after it.
    pub(super) async fn effect<T>(&self, name: String, make: impl FnOnce(&mut World) -> T) -> T {
        self.step().await;
        let outcome = make(&mut self.world());
        self.world().effects.push(name);
        self.step().await;
        outcome
    }

    async fn step(&self) {
        match self.steps_left.get() {
            Some(0) => {
                self.killed.notify_one();
                std::future::pending().await
            }
            Some(left) => self.steps_left.set(Some(left - 1)),
            None => {}
        }
    }
}
