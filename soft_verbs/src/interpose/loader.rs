//! `dlopen` and `dlvsym`, so that a program which opens libibverbs or librdmacm by name gets this
//! library.
//!
//! Both look at their return address, for the caller's search path and for `RTLD_NEXT`. So ours
//! leave no frame: each lets a function change the arguments, and jumps to where that one says.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use super::next::next;

type Arguments = [*const c_char; 3];

macro_rules! trampoline {
    ($name:ident, $choose:ident) => {
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            // Three pushes leave the stack aligned for a call.
            naked_asm!(
                "push rdx", "push rsi", "push rdi",
                "mov rdi, rsp",
                "call {choose}",
                "pop rdi", "pop rsi", "pop rdx",
                "jmp rax",
                choose = sym $choose,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            naked_asm!(
                "stp x29, x30, [sp, #-48]!", "stp x0, x1, [sp, #16]", "str x2, [sp, #32]",
                "add x0, sp, #16",
                "bl {choose}",
                "mov x16, x0",
                "ldr x2, [sp, #32]", "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #48",
                "br x16",
                choose = sym $choose,
            )
        }
    };
}

trampoline!(dlopen, choose_dlopen);
trampoline!(dlvsym, choose_dlvsym);

/// # Safety
///
/// `text` must be null or a string.
unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

unsafe extern "C" fn choose_dlopen([path, ..]: &mut Arguments) -> *mut c_void {
    // SAFETY: the first argument of `dlopen`.
    let file = unsafe { bytes(*path) }.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if file.starts_with(b"libibverbs.so") || file.starts_with(b"librdmacm.so") {
        // SAFETY: zeros are valid for the answer. Our own name lives as long as we are loaded.
        unsafe {
            let mut ours: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(choose_dlopen as *const c_void, &mut ours) != 0 {
                *path = ours.dli_fname;
            }
        }
    }
    next!(dlopen)
}

/// Our symbols have no versions, which `dlvsym` would hold against them.
unsafe extern "C" fn choose_dlvsym([_, name, _]: &mut Arguments) -> *mut c_void {
    // SAFETY: the second argument of `dlvsym`.
    let name = unsafe { bytes(*name) };
    let is_ours = [&b"ibv_"[..], b"_ibv_", b"rdma_"].iter().any(|prefix| name.starts_with(prefix));
    if is_ours { next!(dlsym) } else { next!(dlvsym) }
}
