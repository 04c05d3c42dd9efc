//! Standard output is for results and standard error for the rest. Neither may cause a panic.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Once};

use clap::builder::{PathBufValueParser, TypedValueParser};
use comfy_table::{CellAlignment, Table, presets};
use signal_hook::consts::SIGXFSZ;
use tensorlane_base::{Context, Result, Settings};
use tensorlane_os::limits::check_file_size;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

/// Prints a result. A broken pipe, as from `head`, is not an error.
pub fn print(text: impl Display) -> Result<()> {
    survive_file_size_limit();
    let line = format!("{text}\n");
    let position = rustix::fs::tell(io::stdout()).unwrap_or(0) as usize;
    let written = match io::stdout().write_all(line.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            // A file opened with `O_APPEND` has no meaningful offset before the first write, so use
            // its size too.
            let size = rustix::fs::fstat(io::stdout()).map_or(0, |it| it.st_size) as usize;
            check_file_size((position + line.len()).max(size + 1)).and(Err(error))
        }
        written => written,
    };
    written.context(|| "cannot write to standard output")
}

/// Makes a write past RLIMIT_FSIZE return an error instead of killing the process with SIGXFSZ. It
/// installs a handler, because child programs would inherit an ignored signal.
fn survive_file_size_limit() {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| _ = signal_hook::flag::register(SIGXFSZ, Arc::default()));
}

/// Parses the name of an output file, and rejects an extension other than `format`.
pub fn file_in(format: &'static str) -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(move |path| match path.extension() {
        Some(claimed) if !claimed.eq_ignore_ascii_case(format) => {
            Err(format!("the only format is {format}, so end the name with .{format}"))
        }
        _ => Ok(path),
    })
}

/// Sends the libraries' log events to standard error, at the level in the settings.
pub fn start_log(settings: &Settings) {
    /// The time, and the rank.
    struct Stamp(usize);
    impl FormatTime for Stamp {
        fn format_time(&self, line: &mut Writer<'_>) -> std::fmt::Result {
            let now = humantime::format_rfc3339_micros(std::time::SystemTime::now());
            write!(line, "{now} rank {}", self.0)
        }
    }
    survive_file_size_limit();
    let stamp = Stamp(settings.job.as_ref().map_or(0, |job| job.rank));
    let lines = tracing_subscriber::fmt().with_max_level(settings.log).with_timer(stamp);
    // Logging internal errors would panic if standard error is closed.
    let _ = lines.with_writer(io::stderr).with_ansi(false).log_internal_errors(false).try_init();
}

/// Escapes control characters, so that text from a file or a peer cannot control the terminal.
pub fn plain(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// Formats a table without borders. A heading that starts with `>` marks a right-aligned column.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings.map(|it| it.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.map(|it| plain(&it))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
