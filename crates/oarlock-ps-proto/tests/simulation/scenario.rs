//! What a seed stands for: a job, its faults, and then a calm in which all must come to an end.

use std::collections::BTreeSet;
use std::time::Duration;

use oarlock_table::Mode;

use crate::checks;
use crate::faults::{FAULTS, Fault};
use crate::history::{History, TABLES};
use crate::network::{Event, Message, Network, Node};
use crate::server::Server;
use crate::trainer::{Job, Trainer};

/// The least time for which a server that has restarted waits for a client.
const RESTART_GRACE_MIN: Duration = Duration::from_secs(15);

/// How long each stage of the calm may take.
const CALM_LIMIT: Duration = Duration::from_secs(300);

pub struct Scenario {
    pub job: Job,
    pub peer_timeout: Duration,
    pub syncs_always: bool,
    /// How many tables make a worker wait for others.
    pub waiting_tables: usize,
    pub network: Network,
    pub history: History,
    pub servers: Vec<Server>,
    pub trainers: Vec<Trainer>,
}

impl Scenario {
    pub fn new(seed: u64, is_traced: bool) -> Scenario {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (server_ids, workers) = (Vec::from_iter(1..=rng.u64(1..=3)), rng.usize(1..=4));
        let (tables, stale) = (rng.usize(1..=TABLES.len()), Mode::stale(workers, rng.u64(1..=3)));
        let kinds = [Mode::Async, Mode::sync(workers), Mode::sync(workers), stale];
        let modes = Vec::from_iter((0..tables).map(|_| kinds[rng.usize(..kinds.len())]));
        let waiting_tables = modes.iter().filter(|it| **it != Mode::Async).count();
        // Pushes that overtake one that raised could leave the workers waiting at different tables.
        let window = if waiting_tables <= 1 && rng.bool() { 3 } else { 1 };
        let timeout = Duration::from_secs([2, 4, 100][rng.usize(..3)]);
        let peer_timeout = Duration::from_secs([3, 30][rng.usize(..2)]);
        let (job, syncs_always) =
            (Job { server_ids, workers, modes, timeout, window }, rng.u8(..4) == 0);
        let mut network = Network::new(rng, is_traced);
        network
            .trace(format_args!("{job:?}, peer timeout {peer_timeout:?}, always {syncs_always}"));
        let server = |it| {
            Server::new((it, job.server_ids.clone()), peer_timeout, syncs_always, &mut network)
        };
        let servers = (0..job.server_ids.len()).map(server).collect();
        let trainer = |worker| {
            let delay = network.millis(0..100);
            network.schedule(Node::Trainer(worker), delay, Event::Start);
            Trainer::new(worker, &job, Some(0))
        };
        let (trainers, history) = ((0..workers).map(trainer).collect(), History::default());
        Scenario {
            job,
            peer_timeout,
            syncs_always,
            waiting_tables,
            network,
            history,
            servers,
            trainers,
        }
    }

    /// Returns the rare paths that it has reached, or what is wrong.
    pub fn run(mut self) -> Result<BTreeSet<&'static str>, String> {
        self.run_faults()?;
        self.trainers.iter_mut().for_each(|it| it.recent_steps = 0);
        self.run_until("training goes on", |it| it.trainers.iter().all(|it| it.recent_steps > 2))?;
        self.trainers.iter_mut().for_each(|it| (it.should_leave, it.is_needed) = (true, false));
        self.run_until("all leave", |it| it.trainers.iter().all(|it| it.has_left))?;

        // Only a client can tell a follower what has become of a staged edit.
        let observer = self.job.workers;
        self.trainers.push(Trainer::new(observer, &self.job, None));
        self.network.schedule(Node::Trainer(observer), Duration::ZERO, Event::Start);
        self.run_until("nothing is staged", |it| {
            let states = || it.servers.iter().map(|it| &it.store.log.state);
            it.trainers[observer].is_idle()
                && states()
                    .all(|it| it.staged.is_empty() && states().all(|other| other.seq == it.seq))
        })?;
        checks::check(&mut self).map(|()| self.history.paths)
    }

    /// They end within the servers' patience, since a trainer that is away for longer counts as dead.
    fn run_faults(&mut self) -> Result<(), String> {
        let rng = &mut self.network.rng;
        let kinds =
            Vec::from_iter((0..rng.usize(1..=6)).map(|_| FAULTS[rng.usize(..FAULTS.len())]));
        let calm_at =
            self.network.now + self.peer_timeout.max(RESTART_GRACE_MIN) - Duration::from_secs(4);
        let mut ends_at = self.network.now;
        for _ in 0..self.network.rng.usize(1..=8) {
            // A fault comes with the last one, during it, or amid the requests that follow it.
            let timing = self.network.rng.u8(..6);
            while timing > 1 && self.network.now < ends_at {
                self.step()?;
            }
            let mut requests =
                self.network.rng.usize(..=[0, 20, 10, 30, 100, 200][timing as usize]);
            while requests > 0 && self.network.now < calm_at {
                requests -= usize::from(self.step()?);
            }
            let longest = [100, 100, 1500, 7000][self.network.rng.usize(..4)];
            let length = self.network.millis(0..longest);
            if self.network.now + length < calm_at {
                let fault = kinds[self.network.rng.usize(..kinds.len())];
                // A trainer that comes back late, or never heard of its last decision, is the hard case.
                let lateness = self.network.millis(0..4000);
                if matches!(fault, Fault::PowerLoss)
                    && self.network.now + length + lateness < calm_at
                {
                    for _ in 0..self.network.rng.usize(..3) {
                        self.inject(Fault::Outage, length + lateness);
                        ends_at = ends_at.max(self.network.now + length + lateness);
                    }
                }
                self.inject(fault, length);
                ends_at = ends_at.max(self.network.now + length);
                self.trainers.iter_mut().for_each(|it| it.recent_steps = 0);
            }
        }
        self.run_until("the faults end", |it| it.network.now > ends_at + Duration::from_secs(1))
    }

    fn run_until(
        &mut self,
        goal: &str,
        is_reached: impl Fn(&Scenario) -> bool,
    ) -> Result<(), String> {
        self.network.trace(format_args!("UNTIL {goal}"));
        let deadline = self.network.now + CALM_LIMIT;
        for _ in 0..200_000 {
            if is_reached(self) {
                return Ok(());
            } else if self.network.now > deadline {
                break;
            }
            self.step()?;
        }
        Err(format!("it hangs before {goal}"))
    }

    /// Handles the next event, and returns whether it was a request.
    fn step(&mut self) -> Result<bool, String> {
        let (node, event) = self.network.next();
        let is_request = matches!(event, Event::Message(_, Message::Request(..)));
        match node {
            Node::Server(at) => {
                self.servers[at].handle(event, &mut self.network, &mut self.history)
            }
            Node::Trainer(at) => {
                self.trainers[at].handle(event, &mut self.network, &mut self.history)
            }
        }
        self.history.fault.take().map_or(Ok(is_request), Err)
    }
}
