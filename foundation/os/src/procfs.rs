//! Reading a process's files in `/proc`. The process is named by its id or as `self`.

/// The text of one of the process's files, or an empty string if it cannot be read. Invalid UTF-8
/// is replaced.
pub fn read(process: &str, file: &str) -> String {
    let bytes = std::fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A field of the process's `status`, such as `PPid`, without its unit.
pub fn status(process: &str, field: &str) -> Option<String> {
    let text = read(process, "status");
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}
