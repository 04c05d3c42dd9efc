//! Reading the kernel's one-line files in `/sys` and `/proc`.

use std::fs;
use std::path::Path;

/// The text of a one-line file of the kernel's.
pub fn read_line(path: impl AsRef<Path>) -> std::io::Result<String> {
    Ok(fs::read_to_string(path)?.trim().into())
}
