//! What must hold once a scenario has ended. A trainer checks its reads as they end.

use std::collections::BTreeMap;

use oarlock_table::{Mode, SHARDS, Table};

use crate::history::{GRADIENT, KEYS, Push, TABLES};
use crate::journal::Log;
use crate::scenario::Scenario;

pub fn check(run: &mut Scenario) -> Result<(), String> {
    let logs = Vec::from_iter(run.servers.iter().map(|it| &it.store.log));
    if logs.iter().any(|log| log.decisions().ne(logs[0].decisions())) {
        return Err("the servers have applied different decisions".into());
    }
    // By push and table, how often each server has applied it.
    let mut counts = BTreeMap::new();
    for (server, log) in logs.iter().enumerate() {
        for (table, pushes) in &log.steps {
            let table = TABLES.iter().position(|it| it == table).unwrap();
            pushes.iter().for_each(|&it| counts.entry((it, table)).or_insert([0; 3])[server] += 1);
        }
    }
    let mut has_exception = false;
    for (at, push) in run.history.pushes.iter().enumerate() {
        for &table in &push.tables {
            let counts = &counts.get(&(at, table)).unwrap_or(&[0; 3])[..logs.len()];
            let is_excepted = check_counts(push, counts, run.syncs_always);
            has_exception |=
                is_excepted.map_err(|it| format!("{it}: {counts:?} of {at}, {push:?}"))?;
        }
    }
    for log in &logs {
        log.steps.iter().try_for_each(|(table, pushes)| check_step(run, log, table, pushes))?;
    }
    if has_exception {
        run.history.reach("the exception: a dead trainer's push was lost with the power");
    }
    Ok(())
}

/// Returns whether it is the one permitted exception.
fn check_counts(push: &Push, counts: &[u32], syncs_always: bool) -> Result<bool, &'static str> {
    let (is_whole, is_absent) =
        (counts.iter().all(|it| *it == 1), counts.iter().all(|it| *it == 0));
    if counts.iter().any(|it| *it > 1) {
        Err("a push was doubled")
    } else if push.is_refused && !push.is_in_doubt && !is_absent {
        Err("a refused push was applied")
    } else if is_whole || is_absent && !push.is_acknowledged {
        Ok(false)
    } else if may_be_lost(push, syncs_always) {
        Ok(true)
    } else {
        Err(if is_absent { "an acknowledged push was lost" } else { "a push was split" })
    }
}

fn may_be_lost(push: &Push, syncs_always: bool) -> bool {
    push.has_trainer_died && push.was_cut && !syncs_always
}

fn check_step(run: &Scenario, log: &Log, name: &str, step: &[usize]) -> Result<(), String> {
    let (table, all) = (&log.shard.tables[name], &run.history.pushes);
    let (keys, mut rows) = (Vec::from_iter(step.iter().map(|&it| KEYS[it])), vec![0.0; step.len()]);
    Table::pull(&[table; SHARDS], &keys, &mut rows, &mut Vec::new());
    if rows.iter().any(|row| *row != -GRADIENT / step.len() as f32) {
        return Err(format!("the rows of the pushes {step:?} are {rows:?}"));
    } else if !matches!(table.header.definition.mode, Mode::Sync { .. }) {
        return Ok(());
    }
    let mut numbers = step.iter().filter_map(|&it| all[it].step);
    if numbers.next().is_some_and(|first| numbers.any(|it| it != first)) {
        return Err(format!("a step has paired the pushes {step:?}, which are of different steps"));
    }
    // A worker is missing only after its last push, or if its push is the exception.
    let has_ended = |worker| {
        let later = log.steps.iter().filter(|it| it.0 == name).skip_while(|it| it.1 != step);
        !later.flat_map(|it| &it.1).any(|&it| all[it].worker == worker)
    };
    let is_lost =
        |worker| all.iter().any(|it| it.worker == worker && may_be_lost(it, run.syncs_always));
    for worker in 0..run.job.workers {
        match step.iter().filter(|&&it| all[it].worker == worker).count() {
            1 => {}
            0 if has_ended(worker) || is_lost(worker) => {}
            count => {
                return Err(format!("the step {step:?} has {count} pushes of worker {worker}"));
            }
        }
    }
    Ok(())
}
