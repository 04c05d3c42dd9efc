//! A test runs once as the conductor and once in each rank. `Job::start` is where they part.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
pub use rustix::process::Signal;
use rustix::process::{Pid, WaitOptions, kill_process, waitpid};
pub use tensorlane::{Error, ErrorKind, Result, Tensor, Transport, World};

use crate::machine::{Hold, MACHINE};
pub use crate::network::*;
pub use crate::skip::*;
pub use crate::tensors::*;

/// Long enough that only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(240);
pub const MIB: usize = 1 << 20;
/// Where rank 0 listens, on a host that a test has made.
pub const ROOT_PORT: u16 = 7000;
const SAYS: &str = "says: ";
const TICKET: &str = "TICKET";

pub struct Job {
    size: usize,
    env: Vec<(String, String)>,
    /// What each rank's command line starts with.
    wrappers: Vec<Vec<String>>,
    ranks: Vec<Option<(Child, Receiver<String>)>>,
    address: SocketAddr,
    _port: OwnedFd,
    machine: Option<Hold<'static>>,
}

impl Job {
    /// With an hour's peer timeout, nothing passes by way of it unless a test asks for that.
    pub fn of(size: usize) -> Self {
        let port =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .unwrap();
        net::sockopt::set_socket_reuseaddr(&port, true).unwrap();
        net::bind(&port, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = net::getsockname(&port).unwrap().try_into().unwrap();
        let ranks = (0..size).map(|_| None).collect();
        let machine = None;
        let job = Self {
            size,
            env: Vec::new(),
            wrappers: vec![Vec::new(); size],
            ranks,
            address,
            _port: port,
            machine,
        };
        job.with("TENSORLANE_PEER_TIMEOUT", "1h").with("TENSORLANE_SECRET", "a test's secret")
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.set(name, value);
        self
    }

    /// For the ranks started from now on.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.push((name.into(), value.to_string()));
    }

    pub fn over(self, transport: Transport) -> Self {
        self.with("TENSORLANE_TRANSPORT", transport)
    }

    pub fn with_peer_timeout(self, timeout: Duration) -> Self {
        self.with("TENSORLANE_PEER_TIMEOUT", format!("{}ms", timeout.as_millis()))
    }

    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrappers.fill(wrapper.iter().map(|&word| word.into()).collect());
        self
    }

    /// Puts the ranks on these hosts, one each.
    pub fn on(mut self, hosts: &[&Host]) -> Self {
        self.wrappers = hosts.iter().map(|host| host.wrapper.clone()).collect();
        self.at(hosts[0].address(0))
    }

    /// Has rank 0 listen at this address of its host.
    pub fn at(mut self, ip: IpAddr) -> Self {
        self.address = SocketAddr::new(ip, ROOT_PORT);
        self
    }

    /// Puts these words just before the program on one rank's command line.
    pub fn wrap(mut self, rank: usize, words: &[&str]) -> Self {
        self.wrappers[rank].extend(words.iter().map(|&word| word.into()));
        self
    }

    /// Runs every rank under `tensorlane soft-roce`, with these flags.
    pub fn on_software_device(self, flags: &[&str]) -> Self {
        let built = |name| env::current_exe().unwrap().with_file_name(name).display().to_string();
        let command = built("../tensorlane");
        let library = built("libtensorlane_soft_verbs.so");
        let words = [&[&command, "soft-roce", "--library", &library], flags, &["--"]].concat();
        (0..self.size).fold(self, |job, rank| job.wrap(rank, &words))
    }

    /// Keeps other tests' jobs off the machine.
    pub fn alone(mut self) -> Self {
        self.machine = Some(MACHINE.hold(&test_name(), true));
        self
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// In a rank, runs `main` and exits. In the conductor, starts nothing yet.
    pub fn define(mut self, main: impl FnOnce() -> Result<()>) -> Self {
        if env::var_os("TENSORLANE_RANK").is_some() || is_outsider() {
            main().unwrap();
            say("finished");
            std::process::exit(0);
        }
        self.machine.get_or_insert_with(|| MACHINE.hold(&test_name(), false));
        self
    }

    /// As `define`, with every rank started and joined.
    pub fn start(self, main: impl FnOnce(World) -> Result<()>) -> Self {
        self.define(|| main(World::join()?)).spawn_all()
    }

    /// As `start`, with another `main` for the processes that will attach.
    pub fn start_with_outsiders(
        self,
        member: impl FnOnce(World) -> Result<()>,
        outsider: impl FnOnce(World) -> Result<()>,
    ) -> Self {
        let main = || match is_outsider() {
            true => outsider(World::attach(ticket())?),
            false => member(World::join()?),
        };
        self.define(main).spawn_all()
    }

    pub fn spawn_all(mut self) -> Self {
        (0..self.size).for_each(|rank| self.spawn(rank));
        self
    }

    /// As `start`, and every rank must succeed.
    pub fn run(self, main: impl FnOnce(World) -> Result<()>) {
        self.start(main).finish();
    }

    pub fn spawn(&mut self, rank: usize) {
        let mut command = self.command(&self.wrappers[rank]);
        command
            .env("TENSORLANE_RANK", rank.to_string())
            .env("TENSORLANE_SIZE", self.size.to_string())
            .env("TENSORLANE_ADDR", self.address.to_string());
        self.spawn_as(rank, command);
    }

    /// Starts a process that knows nothing of the job but `ticket`, on `host` or else on rank 0's. Gives the
    /// number by which the other methods know it.
    pub fn spawn_outsider(&mut self, ticket: &str, host: Option<&Host>) -> usize {
        let mut command = self.command(host.map_or(&self.wrappers[0], |it| &it.wrapper));
        command.env_remove("TENSORLANE_SECRET").env(TICKET, ticket);
        self.ranks.push(None);
        self.spawn_as(self.ranks.len() - 1, command);
        self.ranks.len() - 1
    }

    fn command(&self, wrapper: &[String]) -> Command {
        let program = env::current_exe().unwrap().display().to_string();
        let words: Vec<_> = wrapper.iter().chain([&program]).collect();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args([&test_name(), "--exact", "--nocapture", "--quiet"])
            .envs(self.env.clone());
        command
    }

    fn spawn_as(&mut self, rank: usize, mut command: Command) {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (tell, said) = mpsc::channel();
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                match line.split_once(SAYS) {
                    Some((_, saying)) => drop(tell.send(saying.to_owned())),
                    // A guest's panics come this way. They are shown if the test fails.
                    None => println!("rank {rank}: {line}"),
                }
            }
        });
        self.ranks[rank] = Some((child, said));
    }

    /// What `rank` says next.
    #[track_caller]
    pub fn hear(&self, rank: usize) -> String {
        let said = self.ranks[rank].as_ref().unwrap().1.recv_timeout(PATIENCE);
        said.unwrap_or_else(|why| panic!("rank {rank} has failed or hangs: {why}"))
    }

    #[track_caller]
    pub fn expect(&self, rank: usize, words: &str) {
        let said = self.hear(rank);
        assert!(said.contains(words), "rank {rank} said {said:?}, not {words:?}");
    }

    /// Ends the rank's present or next `pause`.
    pub fn resume(&mut self, rank: usize) {
        self.tell(rank, "");
    }

    /// Writes a line to the rank's standard input.
    pub fn tell(&self, rank: usize, line: impl std::fmt::Display) {
        writeln!(self.ranks[rank].as_ref().unwrap().0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn pid(&self, rank: usize) -> Pid {
        Pid::from_child(&self.ranks[rank].as_ref().unwrap().0)
    }

    /// A stop has taken effect when this returns.
    pub fn signal(&self, rank: usize, signal: Signal) {
        kill_process(self.pid(rank), signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(self.pid(rank)), WaitOptions::UNTRACED).unwrap();
        }
    }

    pub fn kill(&mut self, rank: usize) {
        if let Some((mut child, _)) = self.ranks[rank].take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    /// Waits for `rank` to succeed.
    #[track_caller]
    pub fn join(&mut self, rank: usize) {
        self.expect(rank, "finished");
        assert!(self.ranks[rank].take().unwrap().0.wait().unwrap().success());
    }

    /// Waits for `rank` to exit, and gives its status.
    #[track_caller]
    pub fn status(&mut self, rank: usize) -> Option<i32> {
        let child = &mut self.ranks[rank].as_mut().unwrap().0;
        eventually(|| child.try_wait().unwrap().is_some());
        self.ranks[rank].take().unwrap().0.wait().unwrap().code()
    }

    /// Has the ranks' standard error heard with what they say.
    pub fn hearing_errors(mut self) -> Self {
        let words = ["bash", "-c", r#"exec "$@" 2> >(sed -u 's/^/says: /')"#, "bash"];
        self.wrappers.iter_mut().for_each(|it| drop(it.splice(..0, words.map(String::from))));
        self
    }

    /// Waits for every rank that is still running to succeed.
    #[track_caller]
    pub fn finish(mut self) {
        for rank in 0..self.ranks.len() {
            if self.ranks[rank].is_some() {
                self.join(rank);
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        (0..self.ranks.len()).for_each(|rank| self.kill(rank));
    }
}

/// A thread that starts jobs must have its test's name.
pub fn test_name() -> String {
    thread::current().name().unwrap().to_owned()
}

pub fn is_outsider() -> bool {
    env::var_os(TICKET).is_some()
}

/// What an outsider was given.
pub fn ticket() -> String {
    given(TICKET)
}

/// Tells the conductor something.
pub fn say(words: impl std::fmt::Display) {
    println!("{SAYS}{words}");
}

/// Says "paused", and makes no call to the library until the conductor resumes this rank.
pub fn pause() {
    say("paused");
    assert_eq!(
        std::io::stdin().read_line(&mut String::new()).unwrap(),
        1,
        "the conductor has gone"
    );
}

/// What carries this run's tensors. The suite is run once for each transport.
pub fn transport() -> Transport {
    tensorlane_base::Settings::from_env().unwrap().0.transport.unwrap_or(Transport::Shm)
}

/// A value that the conductor gave with `Job::with`.
pub fn given(name: &str) -> String {
    env::var(name).unwrap()
}

/// A figure of this process's, in bytes, from a file of `/proc/self`.
pub fn kilobytes(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    text.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap()
        << 10
}

/// A time that a test relies on, stretched where the processor is emulated.
pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(if is_emulated() { 4 * count } else { count })
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never came to be");
        thread::sleep(Duration::from_millis(2));
    }
}

/// The error in `result`, which must be of this kind and contain these words.
#[track_caller]
pub fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}
