//! A trainer's process. It connects, declares the tables and takes steps. It repeats every call that
//! raises, and connects again if its client has timed out.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use oarlock_base::{Error, ErrorKind, Result};
use oarlock_ps_proto::{Committer, Edit, Fate, Hello, Piece, Raised, Request, Shares};
use oarlock_table::{Definition, Header, Layout, Mode, Payload, Sgd};

use crate::client::{Caller, Client, to_all};
use crate::history::{GRADIENT, History, KEYS, Push, TABLES};
use crate::network::{Event, Network, Node, TICK};

const LAYOUT: Layout = Layout::Sparse(1);

/// What all trainers of a seed have in common.
#[derive(Clone, Debug)]
pub struct Job {
    pub server_ids: Vec<u64>,
    pub workers: usize,
    /// By table.
    pub modes: Vec<Mode>,
    pub timeout: Duration,
    /// How many calls a trainer may have under way.
    pub window: usize,
}

#[derive(Clone, Debug)]
enum Call {
    Join,
    /// A connection that was made again meanwhile has not told its server the list.
    Rejoin,
    CatchUp,
    Declare(usize),
    Define(usize),
    Push(usize),
    /// Of a table, with the pushes that it must see.
    Read(usize, Vec<usize>),
    Sync,
    Leave,
    FinalEdit,
    /// Ends a client whose edits have been finished after its timeout, and connects a new one.
    Succeed,
}

pub struct Trainer {
    /// How many steps it has ended since the scenario last reset this.
    pub recent_steps: u64,
    pub should_leave: bool,
    pub has_left: bool,
    /// Whether it starts again once it has left.
    pub is_needed: bool,
    /// An observer has a number beyond the job's workers. It only connects.
    worker: usize,
    job: Job,
    step: Option<u64>,
    client: Option<Client>,
    /// What a client that timed out has left.
    unfinished: Option<Committer<Caller>>,
    /// Its pushes that raised, and were applied.
    raised: Vec<Raised>,
    /// The calls that make a new client ready, one at a time.
    setup: VecDeque<Call>,
    todo: VecDeque<Call>,
    /// Each with the number of answers that it waits for.
    open: BTreeMap<u64, (Call, usize)>,
    last_call: u64,
    pushes: Vec<usize>,
    is_asleep: bool,
}

impl Trainer {
    pub fn new(worker: usize, job: &Job, step: Option<u64>) -> Trainer {
        let (client, unfinished, raised, setup, todo, open, pushes) = Default::default();
        let (recent_steps, should_leave, has_left, last_call, is_asleep) = Default::default();
        let job = job.clone();
        Trainer {
            recent_steps,
            should_leave,
            has_left,
            is_needed: true,
            worker,
            job,
            step,
            client,
            unfinished,
            raised,
            setup,
            todo,
            open,
            last_call,
            pushes,
            is_asleep,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.client.is_some() && self.setup.is_empty() && self.open.is_empty()
    }

    pub fn note_death(&self, history: &mut History) {
        for &at in &self.pushes {
            let push = &mut history.pushes[at];
            push.has_trainer_died = true;
            // It may have overtaken one whose refusal the trainer never heard.
            push.step.take_if(|_| self.job.window > 1 && !push.is_acknowledged);
        }
    }

    pub fn handle(&mut self, event: Event, network: &mut Network, history: &mut History) {
        if let Event::Start | Event::Tick = event {
            network.schedule(self.node(), TICK, Event::Tick);
        }
        match (event, &mut self.client) {
            (Event::Start, _) => self.connect(network),
            (Event::Wake, None) if !self.has_left => self.connect(network),
            (Event::Wake, _) => self.is_asleep = false,
            (event, Some(client)) => client.handle(event, network),
            (_, None) => {}
        }
        while let Some(client) = &mut self.client {
            let (answers, fault) = (std::mem::take(&mut client.answers), client.fault.take());
            answers.into_iter().for_each(|(call, it)| self.answer(call, it, network, history));
            if let Some(fault) = fault {
                return self.give_up(fault, network, history);
            }
            let Some(call) = self.next_call(network, history) else { return };
            self.start(call, network, history);
        }
    }

    fn node(&self) -> Node {
        Node::Trainer(self.worker)
    }

    fn connect(&mut self, network: &mut Network) {
        let committer = Committer::new(
            network.rng.u64(1..1 << 20) * 10 + self.worker as u64,
            self.job.server_ids.len(),
        );
        self.open_client(committer, Vec::new(), network);
        let tables = (0..self.job.modes.len()).filter(|_| self.worker < self.job.workers);
        self.setup = [Call::Join, Call::Rejoin, Call::CatchUp]
            .into_iter()
            .chain(tables.map(Call::Declare))
            .collect();
        self.is_asleep = false;
    }

    fn open_client(
        &mut self,
        committer: Committer<Caller>,
        server_ids: Vec<u64>,
        network: &mut Network,
    ) {
        let hello = Hello {
            client: 0,
            worker: Some(self.worker).filter(|it| *it < self.job.workers),
            process: String::new(),
            server_index: 0,
            server_ids,
            timeout: self.job.timeout,
            first_open: 0,
            last_decided: 0,
        };
        let client =
            Client::new((self.node(), self.job.server_ids.len()), hello, committer, network);
        self.client.replace(client).into_iter().for_each(|old| old.close(network));
    }

    fn next_call(&mut self, network: &mut Network, history: &mut History) -> Option<Call> {
        let client = self.client.as_mut().filter(|_| !self.is_asleep)?;
        if let (Some(Call::Succeed), true) = (self.setup.front(), self.open.is_empty()) {
            if client.committer.keeps_edits() {
                return Some(Call::Sync);
            }
            self.raised.extend(client.committer.take_raised());
            self.connect(network);
        }
        let client = self.client.as_mut()?;
        if let Some(call) = self.setup.front() {
            return self.open.is_empty().then(|| call.clone());
        } else if self.open.len() >= self.job.window || self.worker >= self.job.workers {
            return None;
        } else if !self.todo.is_empty() || !self.open.is_empty() {
            return self.todo.pop_front();
        } else if self.should_leave {
            if client.committer.keeps_edits() {
                return Some(Call::Sync);
            }
            client.committer.forget_edits();
            return Some(Call::Leave);
        }
        (0..self.job.window).for_each(|_| self.plan_step(network, history));
        // Between faults, more steps would only take time.
        self.sleep(if self.recent_steps < 5 { 60 } else { 3000 }, network);
        self.recent_steps += 1;
        None
    }

    /// All workers push to the tables in one order, but each groups them in its own way.
    fn plan_step(&mut self, network: &mut Network, history: &mut History) {
        let (count, step) = (self.job.modes.len(), self.step);
        let mut tables = Vec::new();
        for table in 0..count {
            tables.push(table);
            if table + 1 == count || network.rng.bool() {
                self.pushes.push(history.pushes.len());
                self.todo.push_back(Call::Push(history.pushes.len()));
                let (worker, tables) = (self.worker, std::mem::take(&mut tables));
                history.pushes.push(Push { worker, tables, step, ..Push::default() });
                if network.rng.u8(..3) == 0 {
                    self.todo.push_back(Call::Read(network.rng.usize(..count), Vec::new()));
                }
            }
        }
        self.step = step.map(|it| it + 1);
    }

    fn sleep(&mut self, millis_max: u64, network: &mut Network) {
        let delay = network.millis(0..millis_max);
        network.schedule(self.node(), delay, Event::Wake);
        self.is_asleep = true;
    }

    fn start(&mut self, mut call: Call, network: &mut Network, history: &mut History) {
        self.last_call += 1;
        let (servers, now) = (self.job.server_ids.len(), network.now);
        let definition = |table: usize| {
            Definition::sparse(1).optimizer(Sgd::new(1.0)).mode(self.job.modes[table])
        };
        let piece = |table: usize, edit, keys| Piece {
            table: TABLES[table].into(),
            layout: LAYOUT,
            edit,
            keys,
        };
        let shares = |pieces, payload| Shares::from(vec![(pieces, Arc::new(payload)); servers]);
        let requests = match &mut call {
            Call::Join | Call::Rejoin => {
                let server_ids = self.job.server_ids.clone();
                to_all(servers, &Request::Join { server_ids, assign: None }, Vec::new())
            }
            &mut Call::Declare(at) => {
                let request =
                    Request::Declare { table: TABLES[at].into(), definition: definition(at) };
                to_all(servers, &request, Vec::new())
            }
            Call::Read(table, seen) => {
                let is_due = |it: &Push| it.is_acknowledged && it.tables.contains(table);
                *seen =
                    self.pushes.iter().copied().filter(|&it| is_due(&history.pushes[it])).collect();
                let request = Request::Contains { table: TABLES[*table].into(), layout: LAYOUT };
                to_all(servers, &request, seen.iter().map(|&it| KEYS[it]).collect())
            }
            Call::Sync => to_all(servers, &Request::Sync, Vec::new()),
            Call::Leave => to_all(servers, &Request::Leave, Vec::new()),
            Call::CatchUp | Call::Define(_) | Call::Push(_) | Call::FinalEdit | Call::Succeed => {
                Vec::new()
            }
        };
        network.trace(format_args!("Trainer({}) CALLS {call:?}", self.worker));
        self.open.insert(self.last_call, (call.clone(), requests.len().max(1)));
        let (client, caller) =
            (self.client.as_mut().unwrap(), Caller { call: self.last_call, requests });
        match call {
            Call::CatchUp => client.committer.submit_catch_up(Some(caller), now),
            Call::FinalEdit => match client.committer.final_edit() {
                Some(shares) => client.committer.submit_edit(caller, shares, 0, now),
                None => client.committer.submit_catch_up(Some(caller), now),
            },
            Call::Define(table) => {
                let header = Header::new(definition(table), network.rng.u64(1..));
                let pieces = vec![piece(table, Edit::Define(header.into()), 0)];
                client.committer.submit_edit(caller, shares(pieces, Payload::default()), 0, now)
            }
            Call::Push(at) => {
                let push = &mut history.pushes[at];
                let pieces = Vec::from_iter(push.tables.iter().map(|&it| piece(it, Edit::Push, 1)));
                let (words, floats) = (vec![KEYS[at]; pieces.len()], vec![GRADIENT; pieces.len()]);
                push.is_refused = false;
                let shares = shares(pieces, Payload { words, floats });
                for raised in self.raised.extract_if(.., |it| it.shares == shares) {
                    client.committer.expect_repeat(raised);
                }
                client.committer.submit_edit(caller, shares, 0, now)
            }
            _ => client.committer.submit_other(caller, now),
        }
        client.drive(network);
    }

    fn answer(
        &mut self,
        id: u64,
        answer: Result<Vec<bool>>,
        network: &mut Network,
        history: &mut History,
    ) {
        let Some((call, awaited)) = self.open.get_mut(&id) else { return };
        *awaited -= 1;
        let (call, is_last) = (call.clone(), *awaited == 0);
        let is_missing = answer.as_ref().is_ok_and(|found| found.contains(&false));
        if is_last || is_missing || answer.is_err() {
            network.trace(format_args!("Trainer({}) ENDS {call:?}: {answer:?}", self.worker));
            self.open.remove(&id);
        }
        match (call, answer) {
            (Call::Read(..), Err(error)) => history.fail(format!("a read failed: {error}")),
            (call, Err(error)) => {
                let is_partial = error.to_string().contains("took this step");
                history.reach(match error.kind() {
                    _ if is_partial => "a push was refused after a part",
                    ErrorKind::Timeout => "a call was refused at its timeout",
                    ErrorKind::PeerLost => "a call was refused for a lost worker",
                    _ => "a call was refused otherwise",
                });
                self.repeat(call, is_partial, history);
                self.sleep(400, network);
            }
            (Call::Read(table, seen), Ok(found)) if is_missing => history.fail(format!(
                "a read of table {table} has missed an acknowledged push: {seen:?} {found:?}"
            )),
            (Call::Declare(table), _) if is_missing => self.setup.push_front(Call::Define(table)),
            _ if !is_last => {}
            (Call::Push(push), _) => history.pushes[push].is_acknowledged = true,
            (Call::Read(..) | Call::Sync | Call::Succeed, _) => {}
            (Call::Leave, _) => {
                self.client.take().into_iter().for_each(|it| it.close(network));
                self.has_left = !self.is_needed;
                if self.is_needed {
                    history.reach("a trainer left amid the faults");
                    // Its later death excuses none of them.
                    (self.should_leave, self.pushes) = (false, Vec::new());
                    self.sleep(1000, network);
                }
            }
            (Call::Join, _) => {
                let server_ids = self.job.server_ids.clone();
                self.setup.pop_front();
                if let Some(committer) = self.unfinished.take() {
                    self.open_client(committer, server_ids, network);
                    self.setup = [Call::CatchUp, Call::FinalEdit, Call::Succeed].into();
                } else {
                    self.client.as_mut().unwrap().hello.server_ids = server_ids;
                }
            }
            (
                Call::Rejoin | Call::CatchUp | Call::FinalEdit | Call::Declare(_) | Call::Define(_),
                _,
            ) => _ = self.setup.pop_front(),
        }
    }

    fn repeat(&mut self, call: Call, is_in_doubt: bool, history: &mut History) {
        let Call::Push(at) = call else { return };
        let push = &mut history.pushes[at];
        (push.is_refused, push.is_in_doubt) = (true, push.is_in_doubt || is_in_doubt);
        // Its later pushes may have overtaken it.
        if self.job.window > 1 {
            self.step = None;
            self.pushes
                .iter()
                .filter(|it| **it >= at)
                .for_each(|&it| history.pushes[it].step = None);
        }
        let is_earlier = |it: &Call| matches!(it, Call::Push(other) if *other < at);
        self.todo.insert(self.todo.iter().take_while(|it| is_earlier(it)).count(), call);
    }

    fn give_up(&mut self, fault: Error, network: &mut Network, history: &mut History) {
        network.trace(format_args!("Trainer({}) GIVES UP: {fault}", self.worker));
        let Some(mut client) = self.client.take() else { return };
        if fault.kind() != ErrorKind::Timeout {
            return history.fail(format!("a client has failed for good: {fault}"));
        }
        history.reach("a client timed out");
        client.close(network);
        for (Caller { call, .. }, fate) in client.committer.abandon() {
            match (fate, self.open.get(&call)) {
                (Fate::Known(outcome), _) => self.answer(
                    call,
                    outcome.map(|()| Vec::new()).map_err(|it| it.1),
                    network,
                    history,
                ),
                (Fate::Unknown, Some((Call::Push(push), _))) => {
                    history.reach("a push was left in doubt");
                    history.pushes[*push].is_in_doubt = true;
                }
                _ => {}
            }
        }
        for (call, _) in std::mem::take(&mut self.open).into_values() {
            self.repeat(call, false, history);
        }
        if !client.hello.server_ids.is_empty() {
            self.unfinished = Some(client.committer);
        }
        self.sleep(1000, network);
    }
}
