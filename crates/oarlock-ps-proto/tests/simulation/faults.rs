//! The faults, and what each does to the processes and the network.

use std::time::Duration;

use oarlock_ps_proto::rules::SILENCE_MAX;

use crate::network::{DELAY_MAX, Ending, Event, Node};
use crate::scenario::Scenario;
use crate::trainer::Trainer;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Break,
    Outage,
    ServerKill,
    PowerLoss,
    ServerStall,
    FullDisk,
    FullMemory,
    TrainerKill,
    TrainerStall,
    /// A trainer closes its client and starts again. All that it has pushed must be safe by then.
    TrainerExit,
}

use Fault::*;

/// A seed draws its faults from some of these.
pub const FAULTS: [Fault; 13] = [
    Break,
    Outage,
    Outage,
    ServerKill,
    PowerLoss,
    PowerLoss,
    PowerLoss,
    ServerStall,
    FullDisk,
    FullMemory,
    TrainerKill,
    TrainerStall,
    TrainerExit,
];

impl Scenario {
    pub fn inject(&mut self, fault: Fault, length: Duration) {
        let network = &mut self.network;
        let (worker, until) = (network.rng.usize(..self.job.workers), network.now + length);
        let all = (1 << self.servers.len()) - 1;
        let mask: usize = if network.rng.bool() { all } else { network.rng.usize(1..=all) };
        let servers = Vec::from_iter((0..self.servers.len()).filter(|it| mask >> it & 1 == 1));
        network
            .trace(format_args!("FAULT {fault:?} for {length:?}: worker {worker} or {servers:?}"));
        let silence = (self.peer_timeout.min(SILENCE_MAX), Ending::Silence);
        let soon = [(); 2].map(|()| (network.millis(0..50), Ending::Break));
        let trainer = Node::Trainer(worker);
        match fault {
            TrainerKill => return self.kill_trainers(worker, length, silence),
            // Where tables wait, the others would go on without it.
            TrainerExit => return self.trainers[worker].should_leave |= self.waiting_tables == 0,
            TrainerStall => {
                if length > silence.0 {
                    network.cut(|it| it[0] == trainer, [(length, Ending::Break), silence]);
                }
                let stall = network.stalls.entry(trainer).or_insert(until);
                return *stall = until.max(*stall);
            }
            _ => {}
        }
        for index in servers {
            let (node, server) = (Node::Server(index), &mut self.servers[index]);
            match fault {
                Break => network.cut(|it| *it == [trainer, node], soon),
                Outage => {
                    let outage = network.outages.entry([trainer, node]).or_insert(until);
                    *outage = until.max(*outage);
                    network.cut(|it| *it == [trainer, node], [soon[0], silence]);
                }
                ServerKill | PowerLoss => {
                    server.kill();
                    if let PowerLoss = fault {
                        server.store.log.lose_power(&mut network.rng, &mut self.history);
                    }
                    network.cancel_timers(node);
                    let noticed = (network.millis(0..50) * network.rng.u32(1..20), Ending::Break);
                    network.cut(|it| it[1] == node, [noticed, soon[1]]);
                    let delay = length.mul_f64(0.5 + network.rng.f64() / 2.0);
                    network.schedule(node, delay, Event::Start);
                }
                ServerStall => {
                    let stall = network.stalls.entry(node).or_insert(until);
                    *stall = until.max(*stall);
                }
                FullDisk => server.fill_disk(until),
                FullMemory => server.store.memory_full_until = until,
                TrainerKill | TrainerStall | TrainerExit => unreachable!("they hit no server"),
            }
        }
    }

    /// A worker that restarts alone can't tell at which table the others wait for it. So where
    /// several tables wait, the whole job restarts.
    fn kill_trainers(&mut self, worker: usize, length: Duration, silence: (Duration, Ending)) {
        let network = &mut self.network;
        let is_whole = self.waiting_tables > 1 || network.rng.u8(..4) == 0;
        let step = is_whole.then(|| network.rng.u64(..1 << 40));
        for worker in (0..self.job.workers).filter(|it| is_whole || *it == worker) {
            let (node, closed) = (Node::Trainer(worker), (network.millis(0..50), Ending::Close));
            self.trainers[worker].note_death(&mut self.history);
            self.trainers[worker] = Trainer::new(worker, &self.job, step);
            network.cancel_timers(node);
            // Its host may have gone with it.
            let noticed = if network.rng.u8(..4) == 0 { silence } else { closed };
            network.cut(|it| it[0] == node, [closed, noticed]);
            // The rules take a beat for proof of life, so no process may start while one is under way.
            let delay = length.mul_f64(0.5 + network.rng.f64() / 2.0).max(DELAY_MAX);
            network.schedule(node, delay, Event::Start);
        }
    }
}
