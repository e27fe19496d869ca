use std::sync::{Mutex, mpsc};
use std::thread;

use oarlock_ps::{Client, Definition, ErrorKind, Mode, Others, Sgd, Table};

use crate::proxy::{gate, mentions, over_tcp, proxy};
use crate::servers::Servers;

/// Enough rows for both servers to have some.
const LEN: usize = 8 << 10;

/// The second server learns of the save, and of what follows it, from the other client.
#[test]
fn what_follows_a_save_is_in_no_part_although_a_server_begins_late() {
    let servers = Servers::new(2, u64::MAX);
    let client = servers.connect();
    let table = client.dense_table("before", Definition::dense([LEN]), &[1.0; LEN]).unwrap();
    let ((held, holds), (gate, hold)) = (mpsc::channel(), gate());
    let slow = proxy(servers.running[1].address(), move |bytes| {
        let is_decision = mentions(bytes, "Apply") && mentions(bytes, "meta_bytes");
        !is_decision || held.send(()).is_ok() && gate()
    });
    let saver = over_tcp([servers.running[0].address(), slow]);
    let saving = thread::spawn(move || saver.connect().unwrap().save("one", &[]).unwrap());
    holds.recv().unwrap();
    table.assign(&[2.0; LEN]).unwrap();
    client.dense_table("after", Definition::dense([LEN]), &[1.0; LEN]).unwrap();
    drop(hold);
    saving.join().unwrap();
    client.load_with("one", Others::Drop).unwrap();
    assert_eq!(client.tables().unwrap(), ["before"]);
    assert!(table.pull().unwrap() == [1.0; LEN]);
}

#[test]
fn a_load_leaves_other_tables_alone_unless_it_is_told_to_drop_them() {
    let mut servers = Servers::new(2, u64::MAX);
    let client = servers.connect();
    let make = |name| client.dense_table(name, Definition::dense([LEN]), &[1.0; LEN]).unwrap();
    let saved = ["a", "b"].map(make);
    client.save("one", b"meta").unwrap();
    let tables = [&saved[..], &[make("c")]].concat();
    let change = || tables.iter().for_each(|table| table.assign(&[2.0; LEN]).unwrap());
    let sums = |client: &Client| {
        let sum = |name: &String| match client.table(name).unwrap() {
            Table::Dense(table) => table.pull().unwrap().iter().sum::<f32>() / LEN as f32,
            _ => unreachable!(),
        };
        Vec::from_iter(client.tables().unwrap().iter().map(sum))
    };
    change();
    let errors = [client.load("one"), client.load_tables("one", &["c"])].map(Result::unwrap_err);
    assert!(errors.iter().all(|it| it.to_string().contains("\"c\"")), "{errors:?}");
    assert_eq!(sums(&client), [2.0, 2.0, 2.0]);
    client.load_with("one", Others::Keep).unwrap();
    assert_eq!(sums(&client), [1.0, 1.0, 2.0]);
    change();
    assert_eq!(client.load_tables("one", &["b"]).unwrap(), b"meta");
    assert_eq!(sums(&client), [2.0, 1.0, 2.0]);
    client.close().unwrap();

    servers.restart();
    let client = servers.connect();
    assert_eq!(sums(&client), [2.0, 1.0, 2.0]);
    client.load_with("one", Others::Drop).unwrap();
    assert_eq!(sums(&client), [1.0, 1.0]);
}

#[test]
fn after_a_load_that_was_cut_short_only_a_load_works() {
    let servers = Servers::new(2, u64::MAX);
    let client = servers.connect();
    let table = client.dense_table("w", Definition::dense([LEN]), &[1.0; LEN]).unwrap();
    client.save("one", &[]).unwrap();
    table.assign(&[2.0; LEN]).unwrap();

    let (installed, installs) = mpsc::channel();
    let first = proxy(servers.running[0].address(), move |bytes| {
        !mentions(bytes, "Era") || installed.send(()).is_ok()
    });
    let (gate, hold) = gate();
    let second =
        proxy(servers.running[1].address(), move |bytes| !(mentions(bytes, "Install") && gate()));
    let loader = over_tcp([first, second]).connect().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| loader.load("one").unwrap_err());
        installs.recv().unwrap();
        loader.abort();
    });
    drop(hold);

    // With any answer, the client has also heard of the load.
    client.checkpoints().unwrap();
    for error in [table.pull().unwrap_err(), client.save("one", &[]).unwrap_err()] {
        assert!(error.to_string().starts_with("a load was cut short"), "{error}");
    }
    client.load("one").unwrap();
    assert!(table.pull().unwrap() == [1.0; LEN]);
}

#[test]
fn a_handle_is_refused_once_a_load_has_changed_the_shape_of_its_table() {
    let servers = Servers::new(1, u64::MAX);
    let client = servers.connect();
    client.dense_table("w", Definition::dense([2048]), &[1.0; 2048]).unwrap();
    client.save("one", &[]).unwrap();
    client.drop_table("w").unwrap();
    let table = client.dense_table("w", Definition::dense([4096]), &[2.0; 4096]).unwrap();
    client.load("one").unwrap();
    for error in [table.pull().unwrap_err(), table.assign(&[3.0; 4096]).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().ends_with("dense with shape [2048]. Open it again"), "{error}");
    }
    let Ok(Table::Dense(table)) = client.table("w") else { panic!() };
    assert_eq!(table.pull().unwrap(), [1.0; 2048]);
}

#[test]
fn a_worker_that_leaves_right_after_a_load_is_not_waited_for() {
    let servers = Servers::new(1, u64::MAX);
    let definition = Definition::dense([1]).optimizer(Sgd::new(1.0)).mode(Mode::sync(2));
    let [(table, client), (_, idle)] = [0, 1].map(|worker| {
        let client = servers.builder().worker(worker).connect().unwrap();
        (client.dense_table("w", definition.clone(), &[0.0]).unwrap(), client)
    });
    client.save("one", &[]).unwrap();
    client.load("one").unwrap();
    idle.close().unwrap();
    table.push(&[1.0]).unwrap();
}

#[test]
fn two_names_must_differ_in_more_than_case() {
    let servers = Servers::new(1, u64::MAX);
    let client = servers.connect();
    client.save("best", b"first").unwrap();
    assert_eq!(client.save("Best", b"second").unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(client.load("best").unwrap(), b"first");
}

#[test]
fn a_load_whose_files_a_save_replaces_takes_the_new_ones() {
    let servers = Servers::new(2, u64::MAX);
    let client = servers.connect();
    let table = client.dense_table("w", Definition::dense([LEN]), &[1.0; LEN]).unwrap();
    client.save("one", b"old").unwrap();

    let ((held, holds), (saved, saves)) = (mpsc::channel(), mpsc::channel::<()>());
    let saves = Mutex::new(saves);
    let slow = proxy(servers.running[0].address(), move |bytes| {
        if mentions(bytes, "BeginLoad") && held.send(()).is_ok() {
            let _ = saves.lock().unwrap().recv();
        }
        true
    });
    let loader = over_tcp([slow, servers.running[1].address()]);
    let loading = thread::spawn(move || loader.connect().unwrap().load("one"));
    holds.recv().unwrap();
    table.assign(&[2.0; LEN]).unwrap();
    client.save("one", b"new").unwrap();
    table.assign(&[3.0; LEN]).unwrap();
    drop(saved);
    assert_eq!(loading.join().unwrap().unwrap(), b"new");
    assert_eq!(table.pull().unwrap(), [2.0; LEN]);
}
