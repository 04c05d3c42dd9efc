//! Calls of the C library that programs use to find a device without linking libibverbs. Each is
//! passed on unchanged unless it names that library or the device's files.

mod files;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod loader;
mod next;
mod sysfs;
