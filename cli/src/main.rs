//! The `tensorlane` command, as a program of its own.

fn main() -> std::process::ExitCode {
    tensorlane_cli::main(None, std::env::args_os().skip(1).collect())
}
