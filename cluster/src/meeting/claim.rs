//! Saying that a process has joined as a rank of its launcher's job. A process that the rank starts
//! inherits its variables, and would otherwise wait for a job that has formed.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use mio::net::UnixListener;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use sha2::{Digest, Sha256};
use tensorlane_base::settings::{Job, Meeting, ancestry};
use tensorlane_base::{Result, bail};
use tensorlane_os::{Private, procfs};

use super::{exchange, local};

/// A socket that any process on the host can find. Once it has closed, the rank's descendants still
/// find its [`mark`].
pub struct Claim {
    _listener: Private<UnixListener>,
}

impl Claim {
    /// Under a launcher that lets a rank join only once, the socket stays open for good.
    pub fn make(job: &Job) -> Option<Self> {
        let name = name(job)?;
        let listener = local::listen(&name).ok();
        if matches!(&job.meeting, Meeting::Launched { exchange, .. } if exchange::works_once(exchange))
        {
            std::mem::forget(listener);
            return None;
        }
        if !has_mark("self", &name) {
            // Without it, a child that tries to join waits for the timeout.
            let _ = mark(&name);
        }
        listener.map(|_listener| Self { _listener })
    }

    /// Fails if another process has made it.
    pub fn check(job: &Job) -> Result<()> {
        let Some(name) = name(job) else { return Ok(()) };
        let holder = match local::holder(&name)? {
            Some(holder) => (holder != std::process::id()).then(|| holder.to_string()),
            None => ancestry().skip(1).find(|process| has_mark(process, &name)),
        };
        let Some(holder) = holder else { return Ok(()) };
        bail!(
            FailedPrecondition,
            "two processes claim to be rank {}, and process {holder} has joined already; a \
             process that a rank starts inherits its launcher's variables, and must not join. In \
             Python, join under `if __name__ == \"__main__\":`",
            job.rank
        )
    }
}

/// What tells the rank from the others on this host. A rank that is alone waits for nobody.
fn name(job: &Job) -> Option<String> {
    let place = match &job.meeting {
        _ if job.size == Some(1) => return None,
        Meeting::Launched { exchange, .. } => exchange::job_name(exchange)?,
        Meeting::Given { address, .. } => format!("{} {address}", job.launcher.as_ref()?),
        Meeting::Impossible(_) => return None,
    };
    Some(format!("rank {} of {:?} at {place}", job.rank, job.size))
}

fn label(name: &str) -> String {
    format!("tl-rank-{:x}", Sha256::digest(name))
}

/// Puts `name` among this process's mappings, which takes no descriptor and no memory.
fn mark(name: &str) -> rustix::io::Result<()> {
    let empty = memfd_create(label(name), MemfdFlags::CLOEXEC)?;
    // SAFETY: the kernel chooses a free address, and nothing ever uses it.
    unsafe { mmap(null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, empty, 0) }.map(drop)
}

fn has_mark(process: &str, name: &str) -> bool {
    procfs::read(process, "maps").contains(&label(name))
}
