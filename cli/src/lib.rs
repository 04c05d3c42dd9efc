//! The `tensorlane` command. It parses flags and prints results; the work is done by the libraries.
//! It must not know how a transport moves bytes, or how a graph is planned and run.

mod bench;
mod doctor;
mod dumps;
mod exchange;
mod invocation;
mod job;
mod launch;
mod links;
mod ops;
mod output;
mod payload;
mod progress;
mod roster;
mod run;
mod serve;
mod soft_roce;
mod stats;
mod topo;
mod values;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tensorlane_base::{Result, complain};

pub use crate::invocation::Package;

/// A distributed tensor runtime built on one-sided RDMA reads.
#[derive(Parser)]
#[command(name = "tensorlane", version)]
enum Command {
    /// Start a program as the ranks of one job on this host
    Launch(launch::Args),
    /// Run a frozen TensorFlow graph or a SavedModel across workers
    Run(run::Args),
    /// Run graphs for TensorFlow clients, at a grpc:// target
    Serve(serve::Args),
    /// List and print the tensors that the debugger has dumped
    Dumps(dumps::Args),
    /// List the ops that graphs may use
    Ops(ops::Args),
    /// Time transfers, collectives and links, or accept a whole cluster
    Bench(Box<bench::Args>),
    /// Show the machine, and the cores, memory, NICs and GPU that each rank would get
    Topo(topo::Args),
    /// Show each rank's devices and transports, and check that ranks can read each other
    Doctor(doctor::Args),
    /// Run a program with a software RDMA device, which needs no root
    SoftRoce(soft_roce::Args),
    /// Print a script that has a shell complete this command's flags
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs the command. Call it only once in a process. Not public API.
pub fn main(package: Option<Package>, arguments: Vec<OsString>) -> ExitCode {
    invocation::record(package, arguments);
    let words = [&["tensorlane".into()], invocation::arguments()].concat();
    let matches = Command::command().get_matches_from(words);
    let result = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Launch(args) => launch::main(&args),
        Command::Run(args) => run::main(&args),
        Command::Serve(args) => serve::main(&args, &matches),
        Command::Dumps(args) => dumps::main(&args),
        Command::Ops(args) => ops::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Topo(args) => topo::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::SoftRoce(args) => soft_roce::main(&args),
        Command::Completions { shell } => completions(shell),
    };
    result.unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}

fn completions(shell: clap_complete::Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tensorlane", &mut script);
    output::print(String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
}
