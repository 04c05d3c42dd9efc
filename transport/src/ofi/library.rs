//! Loading libfabric, its errors, and the ownership of its objects.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::{fmt, io};

use tensorlane_base::{Error, ErrorKind, Result, ensure, error};
use tensorlane_os::Origin;
use tensorlane_os::limits::{explain_open, out_of_descriptors};

use super::abi::{self, Fid};

const FILE: &str = "libfabric.so.1";
const OLDEST: Version = Version::new(1, 11);
/// The interface that we ask of a library that has it. From this one on, `efa` reads by RDMA.
const INTERFACE: Version = Version::new(1, 18);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Version(u32);

impl Version {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major << 16 | minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

type GetInfo = unsafe extern "C" fn(
    Version,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const abi::Info,
    found: *mut *mut abi::Info,
) -> c_int;
type OpenFabric =
    unsafe extern "C" fn(*mut abi::FabricAttr, *mut *mut abi::Fabric, *mut c_void) -> c_int;

/// The library's entry points. It is never unloaded.
pub struct Library {
    pub version: Version,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const abi::Info) -> *mut abi::Info,
    pub freeinfo: unsafe extern "C" fn(*mut abi::Info),
    pub fabric: OpenFabric,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

static LOADED: OnceLock<Library> = OnceLock::new();

impl Library {
    /// Loads it on first use, which can take a fifth of a second.
    pub fn get() -> Result<&'static Self> {
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library = keeping_signals(Self::load).map_err(|cause| {
            let remedy = "install libfabric, or add its folder to LD_LIBRARY_PATH";
            match cause.to_string().contains("Too many open files") {
                true => error!(ResourceExhausted, "cannot load {FILE}: {}", out_of_descriptors()),
                false => error!(FailedPrecondition, "{FILE} cannot be loaded ({cause}); {remedy}"),
            }
        })?;
        let version = library.version;
        ensure!(
            version >= OLDEST,
            FailedPrecondition,
            "libfabric is {version}; install {OLDEST} or later"
        );
        Ok(LOADED.get_or_init(|| library))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: these are the types that libfabric's headers give its functions, and they stay
        // valid because the library is never closed.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(FILE)?);
            let version = library.get::<unsafe extern "C" fn() -> Version>(b"fi_version")?;
            Ok(Self {
                version: version(),
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                strerror: *library.get(b"fi_strerror")?,
            })
        }
    }

    pub fn interface(&self) -> Version {
        self.version.min(INTERFACE)
    }
}

/// Runs `call`, and undoes the signal handlers that libfabric or its PSM libraries install meanwhile.
/// Those would turn the program's SIGINT and SIGTERM into an exit, and its crashes into files.
pub fn keeping_signals<T>(call: impl FnOnce() -> T) -> T {
    let before = Vec::from_iter((1..32).filter_map(|signal| Some((signal, action_of(signal)?))));
    let outcome = call();
    for (signal, old) in before {
        let handler = action_of(signal).map_or(old.sa_sigaction, |it| it.sa_sigaction);
        if handler != old.sa_sigaction && is_libfabrics(handler) {
            // SAFETY: it is the action that the program had a moment ago.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    outcome
}

fn action_of(signal: c_int) -> Option<libc::sigaction> {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: this only reads the action, and zeroes are a valid one.
    unsafe {
        (libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0)
            .then(|| action.assume_init())
    }
}

/// Another thread of the program may have installed a handler at the same time, and that one stays.
fn is_libfabrics(handler: usize) -> bool {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address, and leaves the name null or a C string.
    let path = unsafe {
        libc::dladdr(ptr::without_provenance(handler), found.as_mut_ptr());
        text(found.assume_init().dli_fname)
    };
    let file = path.rsplit('/').next().unwrap_or_default();
    let prefixes = ["libfabric", "libpsm", "libinfinipath"];
    prefixes.iter().any(|it| file.starts_with(it)) || file.contains("-fi.so")
}

/// # Safety
///
/// `string` must be null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.unwrap_or_default().to_string_lossy().into_owned()
}

/// The error for one of libfabric's numbers, which calls give negated. It is `Unavailable` unless
/// another try would fail in the same way.
#[cold]
pub fn failure(call: &str, number: isize) -> Error {
    let number = number.unsigned_abs() as c_int;
    let kind = match number {
        libc::EMFILE | libc::ENFILE => {
            let cause = explain_open(io::Error::from_raw_os_error(number));
            return error!(ResourceExhausted, "{call} failed: {cause}");
        }
        libc::ENOMEM | libc::ENOSPC => ErrorKind::ResourceExhausted,
        libc::EINVAL | libc::ENOSYS | libc::EOPNOTSUPP | libc::EMSGSIZE | libc::ENODATA => {
            ErrorKind::FailedPrecondition
        }
        libc::EPERM | libc::EACCES => ErrorKind::PermissionDenied,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format_args!("{call} failed: {}", describe(number)))
}

pub fn describe(number: c_int) -> String {
    // SAFETY: `fi_strerror` takes any number, and gives a static string.
    let words = LOADED.get().map(|library| unsafe { text((library.strerror)(number)) });
    words.unwrap_or_else(|| format!("error {number}"))
}

pub fn check(call: &str, status: c_int) -> Result<()> {
    if status < 0 { Err(failure(call, status as isize)) } else { Ok(()) }
}

/// Owns an object of libfabric's, which begins with a [`Fid`]. A forked child leaves it alone.
pub struct Handle<T> {
    object: NonNull<T>,
    origin: Origin,
}

// SAFETY: every domain is opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// If `open` succeeds it must have stored a new object, whose parents outlive the result.
    pub unsafe fn open(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, open(&mut object))?;
        let object = NonNull::new(object).ok_or_else(|| error!(Internal, "{call} gave nothing"))?;
        Ok(Self { object, origin: Origin::here() })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub fn fid(&self) -> *mut Fid {
        self.get().cast()
    }

    /// # Safety
    ///
    /// `other` must be an open object that outlives this one.
    pub unsafe fn bind(&self, other: *mut Fid, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        check("fi_bind", unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other, flags) })
    }

    pub fn enable(&self) -> Result<()> {
        // SAFETY: this command has no argument.
        check("fi_enable", unsafe { self.control(abi::FI_ENABLE, ptr::null_mut()) })
    }

    /// # Safety
    ///
    /// `argument` must be what `command` takes.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: the object is open, and the rest is the caller's promise.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }
    }

    /// As dropping it, but a refusal is reported. The object is then leaked.
    pub fn close(self) -> Result<()> {
        let fid = ManuallyDrop::new(self).fid();
        // SAFETY: the object is open, and its only owner has gone.
        check("fi_close", unsafe { ((*(*fid).ops).close)(fid) })
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: the object is open, and is not used again.
            unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
        }
    }
}
