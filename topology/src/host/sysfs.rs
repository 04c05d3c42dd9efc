//! Reading the kernel's one-line files in `/sys` and `/proc`.

use std::fs;
use std::path::Path;

/// The trimmed text of a one-line file.
pub fn read_line(path: impl AsRef<Path>) -> std::io::Result<String> {
    Ok(fs::read_to_string(path)?.trim().into())
}
