//! The calls that take a path. One that names a file of [`sysfs`] is given the path of something
//! real that can stand for it.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::Write;
use std::mem::transmute;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::next::next;
use super::sysfs::{self, Node, ROOTS};

/// A real path for one of ours. The empty one does not exist.
#[derive(Default)]
struct StandIn {
    path: CString,
    /// What the path leads to, for a file.
    _file: Option<File>,
    /// What is in it, for a folder.
    names: Option<Vec<OsString>>,
}

/// `None` if the path is not ours.
///
/// # Safety
///
/// `path` must be null or a string.
#[inline]
unsafe fn stand_in(path: *const c_char) -> Option<StandIn> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes())?;
    let is_below = |root: &&str| {
        path.strip_prefix(root.as_bytes()).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    };
    ROOTS.iter().any(is_below).then(|| make(Path::new(OsStr::from_bytes(path))).unwrap_or_default())
}

#[cold]
fn make(path: &Path) -> Option<StandIn> {
    Some(match sysfs::find(path)? {
        Node::Device => StandIn { path: c"/dev/null".into(), ..StandIn::default() },
        Node::Folder(names) => StandIn {
            path: c"/".into(),
            _file: None,
            names: Some(names.into_iter().rev().collect()),
        },
        Node::File(text) => {
            let mut file = File::from(
                memfd_create("sysfs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).ok()?,
            );
            file.write_all(text.as_bytes()).ok()?;
            fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW).ok()?;
            let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
            StandIn { path, _file: Some(file), names: None }
        }
    })
}

/// Defines calls that pass their arguments on, with the stand-in for the one named `path`. A
/// folder's stand-in is used only if `$folders`, since a descriptor of it would list the wrong
/// names. Some are cancellation points, and so may unwind.
macro_rules! redirect {
    (folders: $folders:literal, $(
        $name:ident($($before:ident: $early:ty,)* ; $($after:ident: $late:ty),*) -> $result:ty;
    )*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            $($before: $early,)* path: *const c_char, $($after: $late),*
        ) -> $result {
            type Next =
                unsafe extern "C-unwind" fn($($early,)* *const c_char, $($late),*) -> $result;
            // SAFETY: the hidden function has this signature, and gets the program's arguments.
            unsafe {
                let found = stand_in(path).filter(|it| $folders || it.names.is_none());
                let path = found.as_ref().map_or(path, |it| it.path.as_ptr());
                transmute::<*mut c_void, Next>(next!($name))($($before,)* path, $($after),*)
            }
        }
    )*};
}

// `open` is variadic, but every ABI of Linux passes its mode where a third argument would be.
redirect! {
    folders: false,
    open(; flags: c_int, mode: c_uint) -> c_int;
    open64(; flags: c_int, mode: c_uint) -> c_int;
    __open_2(; flags: c_int) -> c_int;
    __open64_2(; flags: c_int) -> c_int;
    openat(folder: c_int, ; flags: c_int, mode: c_uint) -> c_int;
    openat64(folder: c_int, ; flags: c_int, mode: c_uint) -> c_int;
    __openat_2(folder: c_int, ; flags: c_int) -> c_int;
    fopen(; mode: *const c_char) -> *mut c_void;
    fopen64(; mode: *const c_char) -> *mut c_void;
}

redirect! {
    folders: true,
    access(; mode: c_int) -> c_int;
    faccessat(folder: c_int, ; mode: c_int, flags: c_int) -> c_int;
    stat(; answer: *mut c_void) -> c_int;
    stat64(; answer: *mut c_void) -> c_int;
    lstat(; answer: *mut c_void) -> c_int;
    lstat64(; answer: *mut c_void) -> c_int;
    __xstat(version: c_int, ; answer: *mut c_void) -> c_int;
    __xstat64(version: c_int, ; answer: *mut c_void) -> c_int;
    getxattr(; name: *const c_char, value: *mut c_void, room: usize) -> isize;
    lgetxattr(; name: *const c_char, value: *mut c_void, room: usize) -> isize;
    llistxattr(; names: *mut c_char, room: usize) -> isize;
    statx(folder: c_int, ; flags: c_int, mask: c_uint, answer: *mut c_void) -> c_int;
}

/// A folder of ours that is being read. Its `DIR` is a real one, of its stand-in.
struct Listing {
    folder: usize,
    /// The names that are left, last first.
    names: Vec<OsString>,
    entry: Box<libc::dirent64>,
}

static LISTINGS: Mutex<Vec<Listing>> = Mutex::new(Vec::new());
/// The length of `LISTINGS`. While it is 0, the lock is not taken.
static OPEN: AtomicUsize = AtomicUsize::new(0);

fn listings() -> Option<MutexGuard<'static, Vec<Listing>>> {
    (OPEN.load(Relaxed) > 0).then(|| LISTINGS.lock().unwrap_or_else(PoisonError::into_inner))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opendir(path: *const c_char) -> *mut c_void {
    type Next = unsafe extern "C" fn(*const c_char) -> *mut c_void;
    // SAFETY: the hidden function has this signature, and an entry is only integers.
    unsafe {
        let found = stand_in(path);
        let path = found.as_ref().map_or(path, |it| it.path.as_ptr());
        let folder = transmute::<*mut c_void, Next>(next!(opendir))(path);
        if let Some(names) = found.and_then(|it| it.names).filter(|_| !folder.is_null()) {
            OPEN.fetch_add(1, Relaxed);
            let listing =
                Listing { folder: folder.addr(), names, entry: Box::new(std::mem::zeroed()) };
            if let Some(mut all) = listings() {
                all.push(listing);
            }
        }
        folder
    }
}

/// The next entry of `folder`, or null at its end. `None` if it is not ours.
fn read(folder: *mut c_void) -> Option<*mut c_void> {
    let mut all = listings()?;
    let Listing { names, entry, .. } = all.iter_mut().find(|it| it.folder == folder.addr())?;
    let Some(name) = names.pop() else { return Some(std::ptr::null_mut()) };
    entry.d_ino = 1;
    entry.d_reclen = size_of::<libc::dirent64>() as u16;
    entry.d_name.fill(0);
    entry.d_name.iter_mut().zip(name.as_bytes()).for_each(|(to, &byte)| *to = byte as c_char);
    Some((&raw mut **entry).cast())
}

/// On 64-bit Linux the two kinds of entry are one.
macro_rules! reader {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(folder: *mut c_void) -> *mut c_void {
            type Next = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
            // SAFETY: the hidden function has this signature, and gets the program's argument.
            let pass_on = || unsafe { transmute::<*mut c_void, Next>(next!($name))(folder) };
            read(folder).unwrap_or_else(pass_on)
        }
    )*};
}

reader!(readdir, readdir64);

#[unsafe(no_mangle)]
unsafe extern "C" fn closedir(folder: *mut c_void) -> c_int {
    type Next = unsafe extern "C" fn(*mut c_void) -> c_int;
    if let Some(mut all) = listings() {
        OPEN.fetch_sub(all.extract_if(.., |it| it.folder == folder.addr()).count(), Relaxed);
    }
    // SAFETY: the hidden function has this signature, and gets the program's argument.
    unsafe { transmute::<*mut c_void, Next>(next!(closedir))(folder) }
}
