//! `tensorlane soft-roce`: runs a program with a software RDMA device, by preloading the library
//! that stands in for libibverbs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, io};

use tensorlane_base::settings::{
    Faults, SOFT_ROCE_DEVICE, SOFT_ROCE_FAULTS, SOFT_ROCE_PCAP, parse_bytes, parse_duration,
    parse_mtu,
};
use tensorlane_base::{Context, Result, complain, ensure, error};
use tensorlane_soft_roce::Interface;
use tensorlane_soft_roce::adapter::{Failures, GidChange, Limits, MAX_PORTS, Outage, Profile};

use crate::invocation;

const LIBRARY: &str = "libtensorlane_soft_verbs.so";

#[derive(clap::Args)]
pub struct Args {
    /// A port's IP address or interface; give one for each port [default: the host's own]
    #[arg(long, value_name = "ADDRESS")]
    address: Vec<String>,
    /// How many ports a device has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = parse_count)]
    ports: usize,
    /// How many devices there are. Other flags number their ports together, from 1
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = parse_count)]
    devices: usize,
    /// The largest path MTU
    #[arg(long, value_name = "BYTES", default_value = "4096", value_parser = parse_mtu)]
    mtu: usize,
    /// Say on standard error which rule the program broke, at each refusal and failure
    #[arg(long)]
    explain: bool,
    /// Print each process's packet counters when it exits
    #[arg(long)]
    counters: bool,
    /// Capture each process's packets, in a file with its id in the name
    #[arg(long, value_name = "FILE", env = SOFT_ROCE_PCAP)]
    pcap: Option<OsString>,
    /// The library to preload [default: the one that came with this command]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Faults")]
    faults: FaultArgs,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
struct FaultArgs {
    /// What happens to packets, as in drop=2%,duplicate=1%,reorder=1%,delay=1%,corrupt=0.1%
    #[arg(long, value_name = "LIST", env = SOFT_ROCE_FAULTS, value_parser = Faults::parse)]
    faults: Option<Faults>,
    /// Seeds the random faults [default: that of --faults, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take a port down, as in 2s (for good), 2s+500ms, or 2@2s+500ms for port 2
    #[arg(long, value_name = "[PORT@]TIME[+LENGTH]", value_parser = parse_outage)]
    port_down: Vec<Outage>,
    /// Give a port another GID, as in 2s, or 2@2s=192.0.2.7
    #[arg(long, value_name = "[PORT@]TIME[=ADDRESS]", value_parser = parse_gid_change)]
    change_gid: Vec<GidChange>,
    /// Make each transition to RTR take this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    rtr_delay: Option<Duration>,
    /// Fail a process's first N transitions to RTR, or a share such as 30%, with ETIMEDOUT
    #[arg(long, value_name = "N|SHARE", value_parser = parse_failures)]
    rtr_fail: Option<Failures>,
    /// Have ibv_poll_cq wait this long for a completion, which keeps spinning out of a profile
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    poll_wait: Option<Duration>,
    /// Have no shared receive queues
    #[arg(long)]
    no_srq: bool,
    /// Lower limits of the device, as in max_qp=4,max_cqe=256
    #[arg(long, value_name = "NAME=N", value_delimiter = ',', value_parser = parse_limit)]
    limit: Vec<(String, usize)>,
}

fn parse_count(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|count| (1..=MAX_PORTS).contains(count));
    count.ok_or_else(|| error!(InvalidArgument, "expected a number from 1 to {MAX_PORTS}"))
}

/// Parses `[PORT@]TIME`, followed by `separator` and more if there is more.
fn parse_moment(text: &str, separator: char) -> Result<(usize, Duration, Option<&str>)> {
    let (port, rest) = text.split_once('@').unwrap_or(("1", text));
    let (time, more) = rest.split_once(separator).map_or((rest, None), |it| (it.0, Some(it.1)));
    Ok((parse_count(port).context(|| "the port")? - 1, parse_duration(time)?, more))
}

fn parse_outage(text: &str) -> Result<Outage> {
    let (port, at, length) = parse_moment(text, '+')?;
    let until = length.map(parse_duration).transpose()?.map(|length| at.saturating_add(length));
    Ok(Outage { port, at, until })
}

fn parse_gid_change(text: &str) -> Result<GidChange> {
    let (port, at, address) = parse_moment(text, '=')?;
    let address = address.map(str::parse).transpose();
    let address = address.map_err(|_| error!(InvalidArgument, "expected an IP address after ="))?;
    Ok(GidChange { port, at, address })
}

fn parse_failures(text: &str) -> Result<Failures> {
    let failures = match text.strip_suffix('%') {
        None => text.parse().ok().map(Failures::First),
        Some(percent) => (percent.parse::<f64>().ok())
            .filter(|percent| (0.0..=100.0).contains(percent))
            .map(|percent| Failures::Chance(percent / 100.0)),
    };
    failures.ok_or_else(|| error!(InvalidArgument, "expected a count, or a share from 0% to 100%"))
}

fn parse_limit(text: &str) -> Result<(String, usize)> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    Limits::default().lower(name, 0)?;
    let value = parse_bytes(value)?;
    Limits::default().lower(name, value)?;
    Ok((name.into(), value))
}

fn profile(args: &Args) -> Result<Profile> {
    let faults = &args.faults;
    let mut limits = Limits::default();
    faults.limit.iter().try_for_each(|(name, value)| limits.lower(name, *value))?;
    if faults.no_srq {
        limits.max_srq = 0;
    }
    let mut gid_changes = faults.change_gid.clone();
    gid_changes.sort_by_key(|change| change.at);
    // The program may change its folder before it opens the device.
    let pcap = args.pcap.as_ref().filter(|it| !it.is_empty()).map(path::absolute).transpose()?;
    if let Some(file) = &pcap {
        let folder = file.parent().unwrap_or(file);
        let is_writable =
            folder.is_dir() && rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok();
        let shown = file.display();
        ensure!(
            is_writable && !file.is_dir(),
            InvalidArgument,
            "--pcap {shown} is not a file that can be written"
        );
    }
    let profile = Profile {
        devices: args.devices,
        ports: args.ports,
        addresses: args.address.clone(),
        mtu: args.mtu,
        limits,
        // An empty variable asks for none.
        faults: faults.faults.filter(|it| *it != Faults::default()),
        seed: faults.seed.or(faults.faults.map(|it| it.seed)).unwrap_or(0),
        pcap,
        outages: faults.port_down.clone(),
        gid_changes,
        rtr_delay: faults.rtr_delay.unwrap_or_default(),
        poll_wait: faults.poll_wait,
        rtr_failures: faults.rtr_fail.unwrap_or(Failures::First(0)),
        explains: args.explain,
        prints_counters: args.counters,
        ..Profile::default()
    };
    profile.lay_out(&Interface::list()?)?;
    Ok(profile)
}

fn find_library(named: Option<&PathBuf>) -> Result<PathBuf> {
    if let Some(path) = named {
        ensure!(path.is_file(), NotFound, "--library {} is not a file", path.display());
        return Ok(path::absolute(path)?);
    }
    let home = invocation::home()?;
    let found =
        [home.join(LIBRARY), home.join("../lib").join(LIBRARY)].into_iter().find(|it| it.is_file());
    found.ok_or_else(|| {
        error!(
            NotFound,
            "soft-roce needs {LIBRARY}, which `cargo install` does not bring. Use the command of \
             the Python wheel, or run `make build` in tensorlane's source and copy \
             target/release/{LIBRARY} into {}",
            home.display()
        )
    })
}

/// Adds `item` to the end of the list in a variable of `command`'s.
fn append(command: &mut Command, name: &str, item: &OsStr) {
    let old = env::var_os(name).filter(|old| !old.is_empty());
    command.env(name, Vec::from_iter(old.into_iter().chain([item.into()])).join(OsStr::new(":")));
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let profile = serde_json::to_string(&profile(args)?).map_err(io::Error::other)?;
    let library = find_library(args.library.as_ref())?;
    let has = |text: &OsStr, marks: &[u8]| text.as_bytes().iter().any(|byte| marks.contains(byte));
    let name = library.file_name().unwrap_or_default();
    ensure!(
        !has(library.as_os_str(), b":;$") && !has(name, b" "),
        InvalidArgument,
        "the dynamic loader cannot be given the path {}; copy the library to a plainer one, and \
         name that with --library",
        library.display()
    );
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env(SOFT_ROCE_DEVICE, profile);
    // They are in the profile now, and a job on `verbs` would refuse them.
    command.env_remove(SOFT_ROCE_FAULTS).env_remove(SOFT_ROCE_PCAP);
    // LD_PRELOAD is split at spaces, and LD_LIBRARY_PATH is not.
    match library.parent().filter(|folder| has(folder.as_os_str(), b" ")) {
        Some(folder) => {
            append(&mut command, "LD_LIBRARY_PATH", folder.as_os_str());
            append(&mut command, "LD_PRELOAD", name);
        }
        None => append(&mut command, "LD_PRELOAD", library.as_os_str()),
    }
    // AddressSanitizer would refuse to start behind a preloaded library.
    append(&mut command, "ASAN_OPTIONS", OsStr::new("verify_asan_link_order=0"));
    let cause = command.exec();
    complain(format_args!("cannot run {:?}: {cause}", args.command[0]));
    // These are a shell's statuses for the same.
    Ok(ExitCode::from(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
}
