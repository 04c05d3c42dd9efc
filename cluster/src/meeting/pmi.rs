//! PMI-1, which MPICH's mpiexec and `srun --mpi=pmi2` answer: lines of `key=value` words on a socket.
//! Flux's RFC 13 describes it.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{BorrowedFd, FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use tensorlane_base::{Result, ensure, error};

const KEY: &str = "tensorlane";
/// Longer than any answer to what is asked here.
const MAX_LINE: u64 = 4096;

struct Client(BufReader<UnixStream>);

impl Client {
    /// Sends `command` and its `arguments`, which no error may show, and gives the answer's `field`.
    fn ask(&mut self, command: &str, arguments: &str, field: &str) -> Result<String> {
        self.0.get_mut().write_all(format!("cmd={command}{arguments}\n").as_bytes())?;
        let mut line = String::new();
        self.0.by_ref().take(MAX_LINE).read_line(&mut line)?;
        ensure!(line.ends_with('\n'), Unavailable, "the launcher did not answer `{command}`");
        field_of(&line, field)
            .map(Into::into)
            .ok_or_else(|| error!(Unavailable, "the launcher refused `{command}`"))
    }
}

/// A field of an answer that is no refusal.
pub fn field_of<'a>(line: &'a str, field: &str) -> Option<&'a str> {
    let value =
        |key| line.split_whitespace().find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
    value(field).filter(|_| value("rc").is_none_or(|status| status == "0"))
}

/// Gives every rank the `text` that rank 0 has. It may be called once, and closes `descriptor`.
pub fn share(descriptor: RawFd, text: Option<String>) -> Result<String> {
    let found = std::fs::metadata(format!("/proc/self/fd/{descriptor}"));
    // SAFETY: it has just been found open, and is only asked for its flags.
    let flags = || rustix::io::fcntl_getfd(unsafe { BorrowedFd::borrow_raw(descriptor) });
    // The variable can outlive the launcher's socket, and its number go to one of the program's own.
    // That would be closed on exec, as an inherited one cannot be.
    ensure!(
        found.is_ok_and(|it| it.file_type().is_socket()) && flags().is_ok_and(|it| it.is_empty()),
        FailedPrecondition,
        "PMI_FD={descriptor} is not an open socket; whatever started this rank must leave it open"
    );
    // SAFETY: it is open, the launcher left it for this process's one PMI client, and our caller
    // lets only one call get here.
    let mut client = Client(BufReader::new(unsafe { UnixStream::from_raw_fd(descriptor) }));
    client.ask("init", " pmi_version=1 pmi_subversion=1", "rc").map_err(|error| {
        error!(Unavailable, "{error}; only the first program that a rank runs can join")
    })?;
    let key = format!(" kvsname={} key={KEY}", client.ask("get_my_kvsname", "", "kvsname")?);
    if let Some(text) = text {
        client.ask("put", &format!("{key} value={text}"), "cmd")?;
    }
    client.ask("barrier_in", "", "cmd")?;
    let text = client.ask("get", &key, "value")?;
    // Hydra fails a job whose ranks exit without this.
    client.ask("finalize", "", "cmd").map(|_| text)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_socket_of_the_programs_own_is_left_alone() {
        let (mut own, mut other) = UnixStream::pair().unwrap();
        let error = share(own.as_raw_fd(), None).unwrap_err();
        assert!(error.to_string().contains("must leave it open"), "{error}");
        own.write_all(b"x").unwrap();
        assert_eq!(other.read(&mut [0; 100]).unwrap(), 1);
    }
}
