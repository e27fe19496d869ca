//! Passes on what ranks write, in whole lines that start with the rank.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use oarlock_sys::process::first_readable;

/// A longer line is broken, so that output with no line ends can't fill the memory.
const LINE_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    fn write(self, lines: &[u8]) -> io::Result<()> {
        // Both are locked because they are often one pipe, which would mix long writes.
        let (mut stdout, mut stderr) = (io::stdout().lock(), io::stderr().lock());
        match self {
            Stream::Stdout => stdout.write_all(lines).and_then(|()| stdout.flush()),
            Stream::Stderr => stderr.write_all(lines),
        }
    }
}

/// A thread for each stream of each rank. Dropping it waits for what has been written so far.
pub struct Relay {
    label_digits: usize,
    threads: Vec<JoinHandle<io::Result<()>>>,
    /// Closing this pipe ends the threads, even if some stray process holds their sources open.
    job_running: Option<PipeWriter>,
    job_ended: Arc<PipeReader>,
}

impl Relay {
    pub fn new(ranks: usize) -> io::Result<Relay> {
        let (job_ended, job_running) = io::pipe()?;
        Ok(Relay {
            label_digits: (ranks - 1).to_string().len(),
            threads: Vec::new(),
            job_running: Some(job_running),
            job_ended: Arc::new(job_ended),
        })
    }

    /// A pipe for a rank to write to. If our own stream closes then so does the pipe, and the
    /// rank learns of it as it would without a launcher.
    pub fn pipe(&mut self, rank: usize, stream: Stream) -> io::Result<PipeWriter> {
        self.labelled_pipe(&format!("{rank:>0$}", self.label_digits), stream)
    }

    /// The same for a process that is no rank.
    pub fn labelled_pipe(&mut self, label: &str, stream: Stream) -> io::Result<PipeWriter> {
        let (mut source, sink) = io::pipe()?;
        let mut lines = Lines::new(format!("[{label}] "));
        let job_ended = Arc::clone(&self.job_ended);
        self.threads.push(thread::Builder::new().spawn(move || {
            let mut chunk = vec![0; 1 << 16];
            while first_readable([source.as_fd(), job_ended.as_fd()])? == 0 {
                match source.read(&mut chunk)? {
                    0 => break,
                    len => stream.write(&lines.push(&chunk[..len]))?,
                }
            }
            stream.write(&lines.finish())
        })?);
        Ok(sink)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.job_running = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Cuts a stream into labelled lines. A carriage return ends one too, for progress bars.
struct Lines {
    label: String,
    unfinished: Vec<u8>,
    after_return: bool,
}

impl Lines {
    fn new(label: String) -> Lines {
        Lines { label, unfinished: Vec::new(), after_return: false }
    }

    /// Returns the lines that these bytes complete.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut complete = Vec::new();
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            if self.after_return && piece == b"\n" {
                complete.push(b'\n');
            } else {
                self.unfinished.extend(piece);
                if piece.ends_with(b"\n") || piece.ends_with(b"\r") {
                    complete.extend(self.label.as_bytes());
                    complete.append(&mut self.unfinished);
                } else if self.unfinished.len() >= LINE_BYTES_MAX {
                    complete.extend(self.finish());
                }
            }
            self.after_return = piece.ends_with(b"\r");
        }
        complete
    }

    /// Ends the unfinished line, if there is one, and returns it.
    fn finish(&mut self) -> Vec<u8> {
        if self.unfinished.is_empty() {
            return Vec::new();
        }
        [self.label.as_bytes(), &std::mem::take(&mut self.unfinished), b"\n"].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_however_the_bytes_arrive() {
        let text = b"one\n\n10%\r20%\rdone\r\nlast";
        for chunk_bytes in 1..=text.len() {
            let mut lines = Lines::new("> ".into());
            let mut out: Vec<_> = text.chunks(chunk_bytes).flat_map(|c| lines.push(c)).collect();
            out.extend(lines.finish());
            assert_eq!(out, b"> one\n> \n> 10%\r> 20%\r> done\r\n> last\n", "{chunk_bytes}");
        }
    }

    #[test]
    fn an_endless_line_is_broken() {
        let mut lines = Lines::new("> ".into());
        assert!(lines.push(&vec![b'x'; LINE_BYTES_MAX - 1]).is_empty());
        assert_eq!(lines.push(b"x").len(), "> \n".len() + LINE_BYTES_MAX);
        assert!(lines.finish().is_empty());
    }
}
