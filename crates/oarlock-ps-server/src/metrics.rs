//! The server's metrics, in Prometheus's text format.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use oarlock_table::Section;

use crate::store::Store;

pub(crate) fn text(store: &Store) -> String {
    let (writer, counters, mut text) = (store.writer(), &store.counters, String::new());
    let (clients, tables) =
        (writer.rules.clients.count() as u64, writer.journal.state.tables.clone());
    let log_bytes = writer.journal.stored.as_ref().map(|it| it.log.bytes());
    drop(writer);
    // Each sample has its labels and its value.
    let mut add = |kind: &str, name: &str, help: &str, samples: Vec<(String, u64)>| {
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(text, "{name}{labels} {value}");
        }
    };
    for (name, help, value) in [
        ("oarlock_requests_total", "Requests handled.", &counters.requests),
        ("oarlock_refusals_total", "Requests that ended in an error.", &counters.refusals),
        ("oarlock_pulled_rows_total", "Rows pulled.", &counters.pulled_rows),
        ("oarlock_pushed_rows_total", "Rows pushed.", &counters.pushed_rows),
        ("oarlock_compactions_total", "Compactions of the log.", &counters.compactions),
        (
            "oarlock_early_evictions_total",
            "Evictions at the memory limit.",
            &counters.early_evictions,
        ),
    ] {
        add("counter", name, help, vec![(String::new(), value.load(Relaxed))]);
    }
    for (name, help, value) in [
        ("oarlock_clients", "Clients connected.", Some(clients)),
        ("oarlock_log_bytes", "The length of the log.", log_bytes),
        (
            "oarlock_memory_limit_bytes",
            "What rows and requests may take.",
            Some(store.memory.limit),
        ),
    ] {
        add("gauge", name, help, Vec::from_iter(value.map(|value| (String::new(), value))));
    }
    let mut by_table = |name, help, value: &dyn Fn(&String) -> u64| {
        // Nothing in a table's name needs escaping.
        let sample = |name| (format!("{{table=\"{name}\"}}"), value(name));
        add("gauge", name, help, tables.keys().map(sample).collect())
    };
    let len =
        |name: &String, section| store.shards.sum(name, |_, it| it.section(section).len() as u64);
    by_table("oarlock_table_bytes", "What the rows count against the limit.", &|name| {
        store.shards.sum(name, |_, table| table.bytes().1)
    });
    by_table("oarlock_table_rows", "Rows held.", &|name| len(name, Section::Rows));
    by_table("oarlock_table_candidates", "Keys that wait to be admitted.", &|name| {
        len(name, Section::Candidates)
    });
    by_table("oarlock_table_steps", "Steps taken.", &|name| tables[name].steps);
    text
}
