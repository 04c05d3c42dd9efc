//! Runs perftest between two ranks' hosts, on the ports that we use.

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use tensorlane_base::settings::SECRET;
use tensorlane_base::{Context, Rank, Result, bail, ensure};

use super::results::{Binding, Row};
use crate::exchange::Exchange;
use crate::links::Port;
use crate::stats::{self, Summary};

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// For how long a client is started again, because its server may not be listening yet.
const STARTING: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

/// One run of one of its programs.
pub struct Trial<'a> {
    pub program: &'a str,
    pub bytes: usize,
    pub iterations: usize,
    /// The client, and then the server.
    pub ends: [(Rank, &'a Port); 2],
}

impl Trial<'_> {
    /// Every rank must call it, and rank 0 gets the client's times or why there are none.
    pub fn run(&self, exchange: &Exchange<'_>) -> Result<Option<Result<Summary, String>>> {
        let world = exchange.world();
        let [(client, client_port), (server, server_port)] = self.ends;
        let serve = || -> Result<_> {
            // A port that is free now, and that the firewall lets through.
            let port = world.endpoint().listen()?.local_addr()?.port();
            Ok((
                Process::start(&mut self.command(server_port, port))?,
                world.endpoint().ip()?,
                port,
            ))
        };
        let serving = (world.rank() == server).then(serve);
        let address = serving
            .as_ref()
            .map(|it| it.as_ref().map(|it| (it.1, it.2)).map_err(ToString::to_string));
        let addresses = exchange.gather(address)?;
        let address = exchange.decide(|| Ok(addresses[server].clone()))?;
        let ask = |address: Result<(IpAddr, u16), String>| {
            let (ip, port) = address?;
            let mut command = self.command(client_port, port);
            self.ask(command.arg(ip.to_string())).map_err(|error| error.to_string())
        };
        let times = address.filter(|_| world.rank() == client).map(ask);
        Ok(exchange.gather(times)?.into_iter().flatten().next())
    }

    fn command(&self, port: &Port, tcp_port: u16) -> Command {
        let mut command = Command::new(self.program);
        let (number, gid_index) = port.verbs.unwrap_or((1, 0));
        command.args(["-F", "-d", &port.device]);
        let numbers = [
            ("-i", number.into()),
            ("-p", tcp_port.into()),
            ("-s", self.bytes),
            ("-n", self.iterations),
        ];
        let gid = port.address.map(|_| ("-x", gid_index.into()));
        for (flag, value) in numbers.into_iter().chain(gid) {
            command.args([flag, &value.to_string()]);
        }
        command.env_remove(SECRET).env("LC_ALL", "C");
        command
    }

    fn ask(&self, command: &mut Command) -> Result<Summary> {
        let start = Instant::now();
        loop {
            let text = Process::start(command)?.output()?;
            if let Some(summary) = parse(&text, self.bytes) {
                return Ok(summary);
            }
            let last = text.lines().map(str::trim).rfind(|it| !it.is_empty()).unwrap_or("nothing");
            ensure!(
                start.elapsed() < STARTING,
                Unavailable,
                "it gave no result, and last said: {last:.200}"
            );
            thread::sleep(5 * POLL);
        }
    }

    /// Its row, beside `ours` of the same operation.
    pub fn row(&self, ours: &Row, summary: Summary) -> Row {
        Row {
            summary,
            mean_of: if summary.max_us > 0.0 { 1 } else { self.iterations },
            gb_per_s: stats::gb_per_s(self.bytes as f64, summary.median_us),
            messages_per_s: ours.messages_per_s.map(|_| 1e6 / summary.median_us),
            fastest_rank_us: summary.median_us,
            slowest_rank_us: summary.median_us,
            binding: ours
                .binding
                .iter()
                .cloned()
                .map(|it| Binding { pinned_to: None, ..it })
                .collect(),
            program: Some(self.program.into()),
            ..ours.clone()
        }
    }
}

/// Whether a program is on the path.
pub fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// Reads the row of results for `bytes`. One of latency has the iterations, and in µs the minimum, the
/// maximum, the median, the mean, the deviation, and the 99th and 99.9th percentiles. One of bandwidth
/// has the iterations, the peak and the mean in MiB/s, and the message rate.
fn parse(text: &str, bytes: usize) -> Option<Summary> {
    let numbers = |line: &str| {
        line.split_whitespace().map(|it| it.parse().ok()).collect::<Option<Vec<f64>>>()
    };
    let row = text.lines().filter_map(numbers).find(|it| it.first() == Some(&(bytes as f64)))?;
    let summary = match row[1..] {
        [count, min_us, max_us, median_us, mean_us, _, p99_us, p999_us] => Summary {
            samples: count as usize,
            min_us,
            median_us,
            mean_us,
            p99_us,
            p999_us,
            max_us,
            spread: None,
        },
        [_, _, mib_per_s, _] => {
            let mean_us = bytes as f64 / (mib_per_s * f64::from(1 << 20)) * 1e6;
            Summary { samples: 1, median_us: mean_us, mean_us, ..Summary::default() }
        }
        _ => return None,
    };
    (summary.median_us.is_finite() && summary.median_us > 0.0).then_some(summary)
}

/// A child that ends when this is dropped, or when this rank dies.
struct Process {
    child: Child,
    output: io::PipeReader,
}

impl Process {
    #[allow(unsafe_code)]
    fn start(command: &mut Command) -> Result<Self> {
        let (output, input) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
        // SAFETY: between fork and exec it makes one system call, and touches no memory.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().context(|| "it cannot be started")?;
        Ok(Self { child, output })
    }

    /// What it has printed by its end. That is far less than a pipe holds.
    fn output(mut self) -> Result<String> {
        let start = Instant::now();
        while self.child.try_wait()?.is_none() {
            if start.elapsed() > TIME_LIMIT {
                bail!(DeadlineExceeded, "it did not end in {} s", TIME_LIMIT.as_secs());
            }
            thread::sleep(POLL);
        }
        let mut bytes =
            vec![0; rustix::io::ioctl_fionread(&self.output).map_err(io::Error::from)? as usize];
        self.output.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_row_are_read_and_nothing_else() {
        let latency =
            parse("Mtu : 8\n#bytes #iterations\n 8 100 1.5 9.0 2.0 2.5 0.1 7.0 8.0\n", 8).unwrap();
        assert_eq!(
            [latency.min_us, latency.median_us, latency.p999_us, latency.max_us],
            [1.5, 2.0, 8.0, 9.0]
        );
        assert_eq!(parse(" 1048576 50 2100.0 2000.0 0.002\n", 1 << 20).unwrap().median_us, 500.0);
        assert!(parse(" 8 50 0.00 0.00 0.0\nFailed to complete\n8\n", 8).is_none());
    }
}
