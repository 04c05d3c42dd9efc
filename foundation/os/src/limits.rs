//! Resource limits, and errors that say what the limit is, how much is needed, and how to raise it.
//!
//! Each such error is of the kind [`QuotaExceeded`](io::ErrorKind::QuotaExceeded).

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{cgroup, procfs};

/// The soft limit that we leave for the program's own descriptors. The hard limit can be a billion,
/// but children inherit the soft one and some programs close every descriptor below it at start-up.
const AMPLE_DESCRIPTORS: usize = 1 << 16;
/// The address space kept free for the heap, since Rust aborts when a small allocation fails.
const HEAP_HEADROOM: usize = 4 << 20;
/// The usual limit on a stack, and so the most that a new thread is likely to map.
const STACK: usize = 8 << 20;

/// The last argument of [`raise_descriptor_limit`], for error messages.
static DESCRIPTORS_NEEDED: AtomicUsize = AtomicUsize::new(0);

fn soft_limit(resource: Resource) -> Option<usize> {
    getrlimit(resource).current.map(|limit| limit as usize)
}

fn exceeded(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, message)
}

/// Shows a number of bytes to a person.
pub fn show_bytes(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).display().iec().to_string().replace(".0 ", " ")
}

/// Formats a limit and a need, in exact bytes if rounding would make them look equal.
fn show_both(limit: usize, need: usize) -> [String; 2] {
    let rounded = [limit, need].map(show_bytes);
    if rounded[0] == rounded[1] { [limit, need].map(|it| format!("{it} bytes")) } else { rounded }
}

/// A numeric field of `/proc/self/status`.
fn status(field: &str) -> Option<usize> {
    procfs::status("self", field)?.parse().ok()
}

/// Raises the soft limit on descriptors, up to the hard limit, so that the job's `need` descriptors
/// do not come out of the program's share.
pub fn raise_descriptor_limit(need: usize) {
    DESCRIPTORS_NEEDED.store(need, Relaxed);
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return };
    let wanted = (AMPLE_DESCRIPTORS + need) as u64;
    let raised = wanted.min(maximum.unwrap_or(u64::MAX));
    if raised > soft {
        // If a sandbox refuses, a later error reports the limit that is in force.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum });
    }
}

/// The error for when no descriptor is free.
#[cold]
pub fn out_of_descriptors() -> io::Error {
    let limit = soft_limit(Resource::Nofile).unwrap_or(usize::MAX);
    let need = match DESCRIPTORS_NEEDED.load(Relaxed) {
        0 => "this process needs more".into(),
        need => format!("this rank needs up to {need} besides the program's own"),
    };
    exceeded(format!(
        "the limit on open descriptors is {limit}, all are in use, and {need}; raise it with \
         `ulimit -n`, nofile in /etc/security/limits.conf, or --ulimit nofile for a container"
    ))
}

/// Explains a failure to open a descriptor, if a limit is the cause.
pub fn explain_open(cause: io::Error) -> io::Error {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => out_of_descriptors(),
        Some(libc::ENFILE) => exceeded(
            "the host has reached its limit on open files; raise the sysctl fs.file-max".into(),
        ),
        Some(libc::ETOOMANYREFS) => exceeded(format!(
            "the limit on descriptors is {}, and this user's processes need more than that on their \
             way to each other; raise it with `ulimit -n`",
            soft_limit(Resource::Nofile).unwrap_or(usize::MAX)
        )),
        _ => cause,
    }
}

/// Fails if a file, such as a memfd, may not grow to `len` bytes. Trying would raise SIGXFSZ.
pub fn check_file_size(len: usize) -> io::Result<()> {
    let Some(limit) = soft_limit(Resource::Fsize).filter(|&limit| len > limit) else {
        return Ok(());
    };
    let [limit, len] = show_both(limit, len);
    Err(exceeded(format!(
        "the file size limit is {limit}, and this needs a file of {len}; raise it with `ulimit -f \
         unlimited`"
    )))
}

/// Fails if mapping `len` more bytes would leave too little address space for the heap.
pub(crate) fn check_address_space(len: usize) -> io::Result<()> {
    let need = len.saturating_add(HEAP_HEADROOM);
    shortage(Resource::As, need).map_or(Ok(()), Err)
}

/// An error if `len` more bytes would exceed the memory limit `resource`.
fn shortage(resource: Resource, len: usize) -> Option<io::Error> {
    let (name, field, flag) = match resource {
        Resource::Data => ("data segment", "VmData", 'd'),
        Resource::Memlock => ("locked-memory", "VmLck", 'l'),
        _ => ("address space", "VmSize", 'v'),
    };
    let limit = soft_limit(resource)?;
    let need = (status(field).unwrap_or(0) << 10).saturating_add(len);
    (need > limit).then(|| {
        let [limit, need] = show_both(limit, need);
        exceeded(format!(
            "the {name} limit is {limit}, and this process needs {need}; raise it with `ulimit \
             -{flag} unlimited`"
        ))
    })
}

/// An error that names the limit, if one prevents allocating `len` more bytes.
#[cold]
pub fn memory_shortage(len: usize) -> Option<io::Error> {
    shortage(Resource::As, len).or_else(|| shortage(Resource::Data, len))
}

/// Explains a failure to map `len` bytes, if a limit is the cause.
#[cold]
pub fn explain_mapping(len: usize, cause: io::Error) -> io::Error {
    let explained = match cause.raw_os_error() {
        Some(libc::ENOMEM) => memory_shortage(len).or_else(out_of_mappings),
        // The program has called `mlockall`.
        Some(libc::EAGAIN) => shortage(Resource::Memlock, len),
        _ => None,
    };
    explained.unwrap_or(cause)
}

fn out_of_mappings() -> Option<io::Error> {
    use std::io::BufRead;
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?;
    let limit: usize = limit.trim().parse().ok()?;
    let maps = io::BufReader::new(std::fs::File::open("/proc/self/maps").ok()?);
    // A new mapping can split an existing one in two.
    let need = maps.split(b'\n').take(limit).count() + 2;
    (need > limit).then(|| {
        exceeded(format!(
            "the limit on mappings is {limit}, and this process needs {need}; raise the sysctl \
             vm.max_map_count"
        ))
    })
}

/// Explains a failure to start a thread, which the C library reports as a bare EAGAIN.
#[cold]
pub fn explain_thread(cause: io::Error) -> io::Error {
    if !matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM)) {
        return cause;
    }
    if let Some(error) = memory_shortage(STACK) {
        return error;
    }
    let (limit, remedy) = match (cgroup::full_task_limit(), soft_limit(Resource::Nproc)) {
        (Some((limit, file)), _) => (
            format!("the cgroup's limit on processes and threads is {limit}"),
            format!("raise {}, or --pids-limit for a container", file.display()),
        ),
        (None, Some(limit)) => (
            format!("this user's limit on processes and threads is {limit}"),
            "raise it with `ulimit -u`".into(),
        ),
        (None, None) => (
            "the host has reached its limit on threads".into(),
            "raise the sysctls kernel.threads-max and kernel.pid_max".into(),
        ),
    };
    let need = status("Threads").unwrap_or(1) + 1;
    exceeded(format!("{limit}, and this process alone needs at least {need}; {remedy}"))
}
