//! How this process was started, so that a subcommand can start copies of it or reject its flags.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

use tensorlane_base::{Context, Result};

/// The package that holds the command, when it runs inside an interpreter.
pub struct Package {
    /// The command line that starts another copy.
    pub program: Vec<OsString>,
    /// The folder of its files.
    pub folder: PathBuf,
}

struct Invocation {
    package: Option<Package>,
    arguments: Vec<OsString>,
}

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

/// Only the first call has an effect.
pub fn record(package: Option<Package>, arguments: Vec<OsString>) {
    INVOCATION.get_or_init(|| Invocation { package, arguments });
}

/// The command line that starts another copy of this command, without its arguments.
pub fn program() -> Result<Vec<OsString>> {
    package().map_or_else(|| Ok(vec![executable()?.into()]), |it| Ok(it.program.clone()))
}

/// The folder of the files that come with the command.
pub fn home() -> Result<PathBuf> {
    package().map_or_else(|| Ok(executable()?.with_file_name("")), |it| Ok(it.folder.clone()))
}

fn package() -> Option<&'static Package> {
    INVOCATION.get()?.package.as_ref()
}

fn executable() -> Result<PathBuf> {
    env::current_exe().context(|| "cannot find this program")
}

pub fn arguments() -> &'static [OsString] {
    INVOCATION.get().map_or(&[], |it| &it.arguments)
}

/// Exits with status 2, for flags that are each valid but conflict.
pub fn usage_error(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}
