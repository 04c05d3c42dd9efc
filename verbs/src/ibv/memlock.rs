//! The limit on locked memory, which verbs reports as a bare ENOMEM.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Error, error};
use tensorlane_os::limits::explain_mapping;

/// How to lift the limit.
pub const REMEDY: &str = "raise it with `ulimit -l unlimited`, memlock in \
    /etc/security/limits.conf, LimitMEMLOCK in the launcher's systemd unit, or --ulimit memlock=-1 \
    for a container";

/// The bytes that this process has registered. Each device counts them again, as the kernel does.
static LOCKED: AtomicUsize = AtomicUsize::new(0);

/// The process has the devices of `tensorlane soft-roce`, which lock nothing and hide all others.
static IS_WAIVED: AtomicBool = AtomicBool::new(false);

pub fn waive() {
    IS_WAIVED.store(true, Relaxed);
}

/// The limit in bytes that holds once a device is open, or `None` if there is none.
pub fn limit() -> Option<usize> {
    let bounded = getrlimit(Resource::Memlock).maximum.filter(|_| !IS_WAIVED.load(Relaxed))?;
    let exempt = rustix::thread::capabilities(None)
        .is_ok_and(|it| it.effective.contains(rustix::thread::CapabilitySet::IPC_LOCK));
    (!exempt).then_some(bounded as usize)
}

/// Lifts the soft limit to the hard one, which any process may.
pub fn raise() {
    let maximum = getrlimit(Resource::Memlock).maximum;
    // If a sandbox refuses, a later error gives the limit that holds.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
}

/// Bytes that count against the limit while this lives.
pub struct Locked(usize);

impl Locked {
    pub fn new(len: usize) -> Self {
        LOCKED.fetch_add(len, Relaxed);
        Self(len)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        LOCKED.fetch_sub(self.0, Relaxed);
    }
}

/// The error for a failure to do `what`, which would have locked about `len` bytes.
pub fn explain(what: &str, len: usize, cause: io::Error) -> Error {
    /// Room for what other libraries and the driver's own queues have locked.
    const UNCOUNTED: usize = 64 << 20;
    let need = LOCKED.load(Relaxed) + len;
    let short = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let soft = limit().and(getrlimit(Resource::Memlock).current).map(|soft| soft as usize);
    match soft.filter(|&soft| short && need + UNCOUNTED > soft) {
        None => Error::from(explain_mapping(len, cause)).context(format_args!("cannot {what}")),
        Some(limit) => {
            let limit = show_bytes(limit);
            let need = show_bytes(need);
            error!(
                ResourceExhausted,
                "cannot {what}: the locked-memory limit is {limit}, and this rank needs over \
                 {need}; {REMEDY}"
            )
        }
    }
}
