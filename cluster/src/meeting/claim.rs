//! Detects a second process that tries to join as the same rank. A rank's child inherits the
//! launcher's environment variables, and would otherwise wait for a job that has already formed.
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

/// An abstract socket that marks the rank as taken on this host. After it closes, the rank's
/// descendants can still find the [`mark`] in its memory map.
pub struct Claim {
    _listener: Private<UnixListener>,
}

impl Claim {
    /// Claims the rank. Under a launcher that lets a rank join only once, the socket is never
    /// closed.
    pub fn make(job: &Job) -> Option<Self> {
        let name = name(job)?;
        let listener = local::listen(&name).ok();
        if matches!(&job.meeting, Meeting::Launched { exchange, .. } if exchange::works_once(exchange))
        {
            std::mem::forget(listener);
            return None;
        }
        if !has_mark("self", &name) {
            // If this fails, a child that tries to join only waits for its timeout.
            let _ = mark(&name);
        }
        listener.map(|_listener| Self { _listener })
    }

    /// Fails if another process has claimed this rank.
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

/// A name for the rank that is unique on this host. A job of one rank needs none, since it never
/// waits.
fn name(job: &Job) -> Option<String> {
    let place = match &job.meeting {
        _ if job.size == Some(1) => return None,
        Meeting::Launched { exchange, .. } => exchange::job_name(exchange)?,
        Meeting::Given { address, .. } => format!("{} {address}", job.launcher.as_ref()?),
        Meeting::Duplicate(_) | Meeting::Supplied | Meeting::Impossible(_) => return None,
    };
    Some(format!("rank {} of {:?} at {place}", job.rank, job.size))
}

fn label(name: &str) -> String {
    format!("tl-rank-{:x}", Sha256::digest(name))
}

/// Maps an empty memfd named after `name`, which shows in `/proc/PID/maps` and costs no descriptor
/// or memory.
fn mark(name: &str) -> rustix::io::Result<()> {
    let empty = memfd_create(label(name), MemfdFlags::CLOEXEC)?;
    // SAFETY: the kernel chooses a free address, and nothing ever uses it.
    unsafe { mmap(null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, empty, 0) }.map(drop)
}

fn has_mark(process: &str, name: &str) -> bool {
    procfs::read(process, "maps").contains(&label(name))
}
