//! A client for PMIx, which prterun, Open MPI's mpirun and `srun --mpi=pmix` serve. It loads
//! libpmix at run time. The types and constants are those of the PMIx Standard's ABI.
//!
//! An MPI library may use libpmix before or after us; `PMIx_Init` is reference-counted. A server
//! older than version 5 refuses a process that has disconnected, so there we finalise only at exit.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::Library;
use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_os::Origin;

use super::job_size::JobSize;

const LIBRARY: &str = "libpmix.so.2";
const KEY: &CStr = c"tensorlane";
const GLOBAL: u8 = 3;
/// `PMIX_RANK_WILDCARD`, which stands for the whole job.
const WILDCARD: u32 = u32::MAX - 1;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    string: *const c_char,
    whole: [usize; 3],
}

#[repr(C)]
struct Directive {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// An array of `pmix_info_t`. The next argument is its length.
type Directives = *const Directive;
type Init = unsafe extern "C" fn(*mut Process, Directives, usize) -> c_int;
type Put = unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int;
type Commit = unsafe extern "C" fn() -> c_int;
type Fence = unsafe extern "C" fn(*const Process, usize, Directives, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Process,
    *const c_char,
    Directives,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(Directives, usize) -> c_int;

/// The session that queried the job's size, kept until it is used to join.
static OPEN: Mutex<Option<Session>> = Mutex::new(None);
static JOB_SIZE: OnceLock<JobSize> = OnceLock::new();
static AT_EXIT: OnceLock<(Finalize, Origin)> = OnceLock::new();

fn done(call: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, Unavailable, "PMIx_{call} failed with status {status}");
    Ok(())
}

fn missing(cause: libloading::Error) -> Error {
    error!(
        FailedPrecondition,
        "PMIX_NAMESPACE is set, but {cause}; put the folder of the launcher's {LIBRARY} in LD_LIBRARY_PATH"
    )
}

/// An initialised library. It is unloaded only once it is finalised, since it has a thread.
struct Session {
    library: ManuallyDrop<Library>,
    process: Process,
    put: Put,
    commit: Commit,
    fence: Fence,
    get: Get,
    finalize: Finalize,
}

impl Session {
    fn open() -> Result<Self> {
        if let Some(session) = OPEN.lock().unwrap_or_else(PoisonError::into_inner).take() {
            return Ok(session);
        }
        // SAFETY: the library is made to be loaded into any process. Each symbol has the type that
        // the standard gives it, and is called only while the library is loaded.
        unsafe {
            let library = ManuallyDrop::new(Library::new(LIBRARY).map_err(missing)?);
            let init = *library.get::<Init>(b"PMIx_Init").map_err(missing)?;
            let mut session = Self {
                process: Process { namespace: [0; 256], rank: 0 },
                put: *library.get(b"PMIx_Put").map_err(missing)?,
                commit: *library.get(b"PMIx_Commit").map_err(missing)?,
                fence: *library.get(b"PMIx_Fence").map_err(missing)?,
                get: *library.get(b"PMIx_Get").map_err(missing)?,
                finalize: *library.get(b"PMIx_Finalize").map_err(missing)?,
                library,
            };
            let status = init(&mut session.process, null(), 0);
            ensure!(
                status == 0,
                Unavailable,
                "PMIX_NAMESPACE is set, but PMIx_Init failed with status {status}; only the first \
                 program that a rank runs can join, and only before MPI_Finalize"
            );
            Ok(session)
        }
    }

    /// Calls `PMIx_Get`. The value is leaked, which is harmless for these few bytes.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<&Data> {
        let owner = Process { rank, ..self.process };
        let mut value = null_mut();
        // SAFETY: the arguments outlive the call, which sets `value` to a valid one or leaves it null.
        let value = unsafe {
            done("Get", (self.get)(&owner, key.as_ptr(), null(), 0, &mut value))?;
            value.as_ref()
        };
        let data = value.filter(|it| it.kind == kind).map(|it| &it.data);
        data.ok_or_else(|| error!(Internal, "PMIx_Get gave {key:?} a value of another type"))
    }

    fn count(&self, key: &CStr) -> Result<usize> {
        // SAFETY: a value of this kind has this field.
        self.get(WILDCARD, key, UINT32).map(|data| unsafe { data.number } as usize)
    }

    fn text_of_root(&self) -> Result<String> {
        // SAFETY: a value of this kind has this field, which is null or a C string.
        unsafe {
            let text = self.get(0, KEY, STRING)?.string;
            ensure!(!text.is_null(), Internal, "PMIx_Get gave no text");
            Ok(CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }

    fn publish(&self, text: &CStr) -> Result<()> {
        let mut value = Value { kind: STRING, data: Data { whole: [0; 3] } };
        value.data.string = text.as_ptr();
        // SAFETY: `Put` copies the value, whose kind is that of its field.
        unsafe {
            done("Put", (self.put)(GLOBAL, KEY.as_ptr(), &mut value))?;
            done("Commit", (self.commit)())
        }
    }

    /// Calls `PMIx_Fence` with data collection. A value that is fetched on demand could be a stale
    /// copy, left by MPI's earlier use of the library.
    fn fence(&self) -> Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let value = Value { kind: BOOL, data: Data { whole: [0; 3] } };
        let mut directive = Directive { key: [0; 512], flags: 0, value };
        directive.key[..COLLECT.len()].copy_from_slice(COLLECT);
        directive.value.data.flag = true;
        // SAFETY: no processes stand for the whole job, and there is one directive.
        done("Fence", unsafe { (self.fence)(null(), 0, &directive, 1) })
    }

    /// Launchers fail a job whose ranks exit without finalising.
    fn close(self, reconnects: bool) -> Result<()> {
        extern "C" fn at_exit() {
            if let Some((finalize, _)) = AT_EXIT.get().filter(|it| !it.1.is_inherited()) {
                // SAFETY: the library is still loaded, and this matches our one `PMIx_Init`.
                unsafe { finalize(null(), 0) };
            }
        }
        if !reconnects && AT_EXIT.set((self.finalize, Origin::here())).is_ok() {
            // SAFETY: the handler is a plain function that lives as long as this code is loaded.
            unsafe { nix::libc::atexit(at_exit) };
            return Ok(());
        }
        // SAFETY: this matches our `PMIx_Init`, and nothing of the library's is used after it.
        done("Finalize", unsafe { (self.finalize)(null(), 0) })?;
        // An MPI library that is loaded later may need its own version, which has the same name.
        drop(ManuallyDrop::into_inner(self.library));
        Ok(())
    }
}

pub fn job_size(reconnects: bool) -> Result<JobSize> {
    if let Some(&job_size) = JOB_SIZE.get() {
        return Ok(job_size);
    }
    let session = Session::open()?;
    let size = session.count(c"pmix.job.size")?;
    let on_one_host = session.count(c"pmix.local.size") == Ok(size);
    match size {
        1 => session.close(reconnects)?,
        _ => *OPEN.lock().unwrap_or_else(PoisonError::into_inner) = Some(session),
    }
    Ok(*JOB_SIZE.get_or_init(|| JobSize { size, on_one_host }))
}

/// Broadcasts rank 0's `text` to every rank.
pub fn share(reconnects: bool, text: Option<String>) -> Result<String> {
    let text = text.map(CString::new).transpose().map_err(std::io::Error::from)?;
    let session = Session::open()?;
    text.map_or(Ok(()), |text| session.publish(&text))?;
    session.fence()?;
    let text = session.text_of_root()?;
    // A server may drop the values of a process that has finalised.
    session.fence()?;
    session.close(reconnects).map(|()| text)
}
