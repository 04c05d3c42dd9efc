//! How this process was started, so that a subcommand can start copies of it or reject its flags.

use std::env;
use std::ffi::OsString;
use std::sync::OnceLock;

use tensorlane_base::{Context, Result};

struct Invocation {
    /// The command line that starts the command, if that is not just the running executable.
    program: Option<Vec<OsString>>,
    arguments: Vec<OsString>,
}

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

/// Only the first call has an effect.
pub fn record(program: Option<Vec<OsString>>, arguments: Vec<OsString>) {
    INVOCATION.get_or_init(|| Invocation { program, arguments });
}

/// The command line that starts another copy of this command, without its arguments.
pub fn program() -> Result<Vec<OsString>> {
    let own = || Ok(vec![env::current_exe().context(|| "cannot find this program")?.into()]);
    INVOCATION.get().and_then(|it| it.program.clone()).map_or_else(own, Ok)
}

pub fn arguments() -> &'static [OsString] {
    INVOCATION.get().map_or(&[], |it| &it.arguments)
}

/// Exits with status 2, for flags that are each valid but conflict.
pub fn usage_error(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}
