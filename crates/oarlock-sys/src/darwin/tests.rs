//! The limits of macOS, which hold for the stand-in too.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};
use std::{process, thread};

use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::shm::{self, Mode, OFlags};

use crate::{darwin, page_bytes, portable};

fn create(label: char, name_bytes: usize) -> rustix::io::Result<impl AsFd> {
    let name = format!("{:_<name_bytes$}", format!("/limits-{label}{}", process::id()));
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR;
    let object = darwin::shm_open(&name, flags, Mode::RUSR | Mode::WUSR)?;
    shm::unlink(name).map(|()| object)
}

#[test]
fn a_name_has_at_most_31_bytes() {
    assert_eq!(create('a', 31).err(), None);
    assert_eq!(create('a', 32).err(), Some(Errno::NAMETOOLONG));
}

#[test]
fn an_object_gets_its_size_once_and_in_whole_pages() {
    let object = create('b', 20).unwrap();
    darwin::ftruncate(&object, 1).unwrap();
    assert_eq!(rustix::fs::fstat(&object).unwrap().st_size as usize, page_bytes());
    assert_eq!(darwin::ftruncate(&object, 1 << 20), Err(Errno::INVAL));
}

#[test]
fn a_connection_that_was_reset_has_no_queue_and_takes_no_options() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let queue = darwin::send_queue(socket.as_fd()).unwrap();
    assert!(queue.is_established && queue.bytes == 0, "{queue:?}");
    assert!(queue.window_bytes > 0 && queue.segment_bytes > 0, "{queue:?}");

    crate::socket::reset_on_close(listener.accept().unwrap().0).unwrap();
    assert_eq!(socket.peek(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(darwin::send_queue(socket.as_fd()).is_none());
    let set = darwin::set_options(socket.as_fd(), |it| Ok(sockopt::set_tcp_nodelay(it, true)?));
    assert_eq!(set.is_err(), portable::is_on());
}

#[test]
fn a_wait_ends_at_its_limit_or_when_it_is_woken() {
    let (word, began_at) = (AtomicU32::new(0), Instant::now());
    darwin::wait(&word, 0, Duration::from_millis(20));
    assert!(began_at.elapsed() >= Duration::from_millis(15));
    darwin::wait(&word, 0, Duration::ZERO);
    darwin::wait(&word, 1, Duration::from_secs(60));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| darwin::wait(&word, 0, Duration::from_secs(60)));
        while !sleeper.is_finished() {
            darwin::wake_all(&word);
            thread::yield_now();
        }
    });
    assert!(began_at.elapsed() < Duration::from_secs(30));
}
