//! Every `TENSORLANE_` variable, parsed here and nowhere else.

mod binding;
mod faults;
mod launchers;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::{self, Debug, Display};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

pub use self::binding::Binding;
pub use self::faults::Faults;
pub use self::launchers::{Exchange, Relay};
use crate::{Context, Error, Rank, Result, bail, ensure, error};

/// This process's rank.
pub const RANK: &str = "TENSORLANE_RANK";
/// The number of ranks.
pub const SIZE: &str = "TENSORLANE_SIZE";
/// Rank 0's `host:port`.
pub const ADDR: &str = "TENSORLANE_ADDR";
/// The job's secret.
pub const SECRET: &str = "TENSORLANE_SECRET";
/// See [`Job::launcher`].
pub const LAUNCHER: &str = "TENSORLANE_LAUNCHER";
/// See [`Meeting::Launched::interface`].
pub const INTERFACE: &str = "TENSORLANE_INTERFACE";
/// The folder of an [`Exchange::File`].
pub const SHARED_DIR: &str = "TENSORLANE_SHARED_DIR";
/// See [`Settings::transport`].
pub const TRANSPORT: &str = "TENSORLANE_TRANSPORT";
/// See [`Settings::peer_timeout`].
pub const PEER_TIMEOUT: &str = "TENSORLANE_PEER_TIMEOUT";
/// See [`Settings::join_timeout`].
pub const JOIN_TIMEOUT: &str = "TENSORLANE_JOIN_TIMEOUT";
/// See [`Settings::arena_limit`].
pub const ARENA_LIMIT: &str = "TENSORLANE_ARENA_LIMIT";
/// See [`Settings::gpu_limit`].
pub const GPU_LIMIT: &str = "TENSORLANE_GPU_LIMIT";
/// See [`Settings::stages_gpu`].
pub const GPU_PATH: &str = "TENSORLANE_GPU_PATH";
/// See [`Settings::offer_limit`].
pub const OFFER_LIMIT: &str = "TENSORLANE_OFFER_LIMIT";
/// See [`Settings::dump_limit`].
pub const DUMP_LIMIT: &str = "TENSORLANE_DUMP_LIMIT";
/// See [`Settings::log`].
pub const LOG: &str = "TENSORLANE_LOG";
/// See [`Settings::max_read`].
pub const MAX_READ: &str = "TENSORLANE_MAX_READ";
/// See [`Settings::spin`].
pub const SPIN: &str = "TENSORLANE_SPIN";
/// See [`Settings::bind`].
pub const BIND: &str = "TENSORLANE_BIND";
/// See [`Rdma::devices`].
pub const RDMA_DEVICE: &str = "TENSORLANE_RDMA_DEVICE";
/// See [`Rdma::port`].
pub const RDMA_PORT: &str = "TENSORLANE_RDMA_PORT";
/// See [`Rdma::gid_index`].
pub const RDMA_GID_INDEX: &str = "TENSORLANE_RDMA_GID_INDEX";
/// See [`Rdma::pkey`].
pub const RDMA_PKEY: &str = "TENSORLANE_RDMA_PKEY";
/// See [`Rdma::service_level`].
pub const RDMA_SERVICE_LEVEL: &str = "TENSORLANE_RDMA_SERVICE_LEVEL";
/// See [`Rdma::traffic_class`].
pub const RDMA_TRAFFIC_CLASS: &str = "TENSORLANE_RDMA_TRAFFIC_CLASS";
/// See [`Rdma::mtu`].
pub const RDMA_MTU: &str = "TENSORLANE_RDMA_MTU";
/// See [`SoftRoce::faults`].
pub const SOFT_ROCE_FAULTS: &str = "TENSORLANE_SOFT_ROCE_FAULTS";
/// See [`SoftRoce::pcap`].
pub const SOFT_ROCE_PCAP: &str = "TENSORLANE_SOFT_ROCE_PCAP";

/// The most ranks in one job.
pub const MAX_RANKS: usize = 1 << 16;
/// The smallest [`Settings::offer_limit`].
pub const MIN_OFFER_LIMIT: usize = 1024;

/// Unlike our own variables, it means something when it is empty.
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// A way of moving bytes between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, within one host.
    Shm,
    /// InfiniBand or RoCE, through libibverbs.
    Verbs,
    /// TCP.
    Tcp,
    /// RoCEv2 in user space.
    SoftRoce,
}

impl Transport {
    /// The name used in settings, flags and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::SoftRoce => "soft-roce",
        }
    }
}

impl Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses a transport's name, or `auto`, which gives `None`.
pub fn parse_transport(text: &str) -> Result<Option<Transport>> {
    let all = [Transport::Shm, Transport::Verbs, Transport::Tcp, Transport::SoftRoce];
    match all.into_iter().find(|transport| text.eq_ignore_ascii_case(transport.name())) {
        None if !text.eq_ignore_ascii_case("auto") => {
            bail!(InvalidArgument, "expected auto, {}", all.map(Transport::name).join(", "))
        }
        found => Ok(found),
    }
}

/// Parses a number of bytes, such as `8`, `4KiB` or `1.5 GB`.
pub fn parse_bytes(text: &str) -> Result<usize> {
    let size = text.parse::<bytesize::ByteSize>().ok();
    size.and_then(|size| usize::try_from(size.0).ok())
        .ok_or_else(|| error!(InvalidArgument, "expected a size such as 4096, 64KiB or 2GiB"))
}

/// Shows a number of bytes to a person.
pub fn show_bytes(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).display().iec().to_string().replace(".0 ", " ")
}

fn parse_level(text: &str) -> Result<LevelFilter> {
    text.parse()
        .map_err(|_| error!(InvalidArgument, "expected off, error, warn, info, debug or trace"))
}

fn parse_duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| error!(InvalidArgument, "expected a time with its unit, such as 500ms or 5s"))
}

fn parse_number(text: &str) -> Result<usize> {
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    usize::from_str_radix(hex.unwrap_or(text), if hex.is_some() { 16 } else { 10 })
        .map_err(|_| error!(InvalidArgument, "expected a whole number"))
}

fn parse_mtu(text: &str) -> Result<usize> {
    let mtu = parse_bytes(text).ok().filter(|it| it.is_power_of_two() && (256..=4096).contains(it));
    mtu.ok_or_else(|| error!(InvalidArgument, "expected 256, 512, 1024, 2048 or 4096"))
}

fn parse_staging(text: &str) -> Result<bool> {
    match &*text.to_ascii_lowercase() {
        "auto" => Ok(false),
        "staged" => Ok(true),
        _ => bail!(InvalidArgument, "expected auto or staged"),
    }
}

fn parse_devices(text: &str) -> Result<Vec<String>> {
    let is_plain = !text.contains(':');
    ensure!(is_plain, InvalidArgument, "give only names here, and the port in {RDMA_PORT}");
    Ok(text.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect())
}

/// The secret that admits a process to a job. It cannot be printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The secret's bytes, to key a proof with.
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Which job to join, and as whom.
#[derive(Clone, Debug)]
pub struct Job {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
    /// How the ranks find each other.
    pub meeting: Meeting,
    /// Where `tensorlane launch` hears which rank failed first.
    pub launcher: Option<String>,
}

/// How a rank learns where rank 0 listens, and the job's secret.
#[derive(Clone, Debug)]
pub enum Meeting {
    /// It has been told.
    Given {
        /// Rank 0's `host:port`.
        address: String,
        /// The job's secret.
        secret: Secret,
    },
    /// Rank 0 chooses both, and tells the others by what their launcher offers.
    Launched {
        /// What it offers.
        exchange: Exchange,
        /// Whether it says that all ranks are on one host.
        on_one_host: bool,
        /// The network interface at which rank 0 is to be reached.
        interface: Option<String>,
    },
}

/// What to use of a machine's RDMA devices. Whatever is not set is chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rdma {
    /// The devices, by name.
    pub devices: Vec<String>,
    /// Those to prefer if none is named. No variable sets this: it is the rank's share of its host.
    pub nearest: Vec<String>,
    /// The port of each device.
    pub port: Option<u8>,
    /// The source address's place in the port's GID table.
    pub gid_index: Option<u8>,
    /// The partition key.
    pub pkey: Option<u16>,
    /// InfiniBand's service level, or a VLAN's priority.
    pub service_level: u8,
    /// The IP header's traffic class.
    pub traffic_class: u8,
    /// The most payload in a packet, if the ports allow more.
    pub mtu: usize,
}

impl Default for Rdma {
    fn default() -> Self {
        let (devices, nearest, port, gid_index, pkey, service_level, traffic_class) =
            Default::default();
        Self { devices, nearest, port, gid_index, pkey, service_level, traffic_class, mtu: 4096 }
    }
}

/// Ways to test and watch a job on `soft-roce`.
#[derive(Clone, Debug, Default)]
pub struct SoftRoce {
    /// What to do to the packets that this rank sends.
    pub faults: Option<Faults>,
    /// Where to record packets. Each rank puts its number in the file's name.
    pub pcap: Option<PathBuf>,
}

/// All of a rank's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The job, or `None` for a world of one.
    pub job: Option<Job>,
    /// The transport that was asked for by name, or `None` to choose for each peer.
    pub transport: Option<Transport>,
    /// Silence after which a rank counts as dead.
    pub peer_timeout: Duration,
    /// How long to wait for every rank to start.
    pub join_timeout: Duration,
    /// The most registered memory, or `None` for the size of the machine's memory.
    pub arena_limit: Option<usize>,
    /// The most of its GPU's memory that a rank takes, or `None` for all.
    pub gpu_limit: Option<usize>,
    /// Whether GPU tensors go through host memory even where they need not.
    pub stages_gpu: bool,
    /// The most tensors sent to one rank and not yet received by it.
    pub offer_limit: usize,
    /// The most bytes that the debugger writes to files for one sink, or for one client's session.
    pub dump_limit: usize,
    /// The network interface at which rank 0 is to be reached, if it chooses its address.
    pub interface: Option<String>,
    /// Which events the command writes to standard error.
    pub log: LevelFilter,
    /// The most bytes that one read moves; larger tensors take several.
    pub max_read: usize,
    /// How long a waiting thread polls before it starts to give up its core.
    pub spin: Duration,
    /// What is held to the rank's share of its host.
    pub bind: Binding,
    /// The entries of `CUDA_VISIBLE_DEVICES`, if that is set.
    pub visible_gpus: Option<Vec<String>>,
    /// For the RDMA transports.
    pub rdma: Rdma,
    /// For `soft-roce` alone.
    pub soft_roce: SoftRoce,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            job: None,
            transport: None,
            peer_timeout: Duration::from_secs(30),
            join_timeout: Duration::from_secs(120),
            arena_limit: None,
            gpu_limit: None,
            stages_gpu: false,
            offer_limit: 1_000_000,
            dump_limit: 16 << 30,
            interface: None,
            log: LevelFilter::OFF,
            max_read: 1 << 30,
            spin: Duration::from_micros(50),
            bind: Binding::ALL,
            visible_gpus: None,
            rdma: Rdma::default(),
            soft_roce: SoftRoce::default(),
        }
    }
}

impl Settings {
    /// Reads this process's environment. Also gives a warning for each misspelt variable.
    pub fn from_env() -> Result<(Self, Vec<String>)> {
        Self::parse(std::env::vars_os())
    }

    /// How long a transport tries a peer that does not answer. It is longer than the peer timeout,
    /// so that a rank that is wholly silent is reported as that.
    pub fn patience(&self) -> Duration {
        self.peer_timeout + Duration::from_secs(1)
    }

    fn parse(all: impl Iterator<Item = (OsString, OsString)>) -> Result<(Self, Vec<String>)> {
        let mut vars = Variables::new(all);
        let default = Self::default();
        let timeouts = Duration::from_millis(100)..=YEAR;
        let interface = vars.take(INTERFACE, |text| Ok(text.to_owned()))?;
        let settings = Self {
            job: vars.job(interface.clone())?,
            transport: vars.take(TRANSPORT, parse_transport)?.flatten(),
            peer_timeout: vars
                .take(PEER_TIMEOUT, within(parse_duration, timeouts.clone()))?
                .unwrap_or(default.peer_timeout),
            join_timeout: vars
                .take(JOIN_TIMEOUT, within(parse_duration, timeouts))?
                .unwrap_or(default.join_timeout),
            arena_limit: vars.take(ARENA_LIMIT, within(parse_bytes, 2 << 20..=1 << 50))?,
            gpu_limit: vars.take(GPU_LIMIT, within(parse_bytes, 2 << 20..=1 << 50))?,
            stages_gpu: vars.take(GPU_PATH, parse_staging)?.unwrap_or(default.stages_gpu),
            offer_limit: vars
                .take(OFFER_LIMIT, within(parse_number, MIN_OFFER_LIMIT..=1 << 28))?
                .unwrap_or(default.offer_limit),
            dump_limit: vars.take(DUMP_LIMIT, parse_bytes)?.unwrap_or(default.dump_limit),
            interface,
            log: vars.take(LOG, parse_level)?.unwrap_or(default.log),
            max_read: vars
                .take(MAX_READ, within(parse_bytes, 1..=1 << 30))?
                .unwrap_or(default.max_read),
            spin: vars
                .take(SPIN, within(parse_duration, Duration::ZERO..=YEAR))?
                .unwrap_or(default.spin),
            bind: vars.take(BIND, Binding::parse)?.unwrap_or(default.bind),
            visible_gpus: (vars.foreign.get(VISIBLE_GPUS))
                .map(|list| list.split(',').map(|entry| entry.trim().into()).collect()),
            rdma: vars.rdma()?,
            soft_roce: SoftRoce {
                faults: vars.take(SOFT_ROCE_FAULTS, Faults::parse)?,
                pcap: vars.take(SOFT_ROCE_PCAP, |text| Ok(text.into()))?,
            },
        };
        Ok((settings, vars.warnings()))
    }
}

fn within<T: Ord + Debug>(
    parse: fn(&str) -> Result<T>,
    range: RangeInclusive<T>,
) -> impl FnOnce(&str) -> Result<T> {
    move |text| {
        let (value, min, max) = (parse(text)?, range.start(), range.end());
        ensure!(value >= *min, InvalidArgument, "the least allowed is {min:?}");
        ensure!(value <= *max, InvalidArgument, "the most allowed is {max:?}");
        Ok(value)
    }
}

/// Our variables. Those that nobody has taken by the end are misspelt.
struct Variables {
    unread: BTreeMap<String, String>,
    known: Vec<&'static str>,
    /// Everyone else's.
    foreign: BTreeMap<String, String>,
}

impl Variables {
    fn new(all: impl Iterator<Item = (OsString, OsString)>) -> Self {
        let text = |text: OsString| text.to_string_lossy().trim().to_owned();
        let (unread, foreign) = all
            .map(|(name, value)| (text(name), text(value)))
            .filter(|(name, value)| !value.is_empty() || name == VISIBLE_GPUS)
            .partition(|(name, _)| name.starts_with("TENSORLANE_"));
        Self { unread, known: Vec::new(), foreign }
    }

    fn take<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.known.push(name);
        let value = self.unread.remove(name);
        value.map(|text| parse(&text).context(|| format!("{name}={text}"))).transpose()
    }

    fn job(&mut self, interface: Option<String>) -> Result<Option<Job>> {
        let text = |text: &str| Ok::<_, Error>(text.to_owned());
        let rank = self.take(RANK, parse_number)?;
        let size = self.take(SIZE, within(parse_number, 1..=MAX_RANKS))?;
        let address = self.take(ADDR, text)?;
        let secret = self.take(SECRET, text)?.map(Secret);
        let launcher = self.take(LAUNCHER, text)?;
        let folder = self.take(SHARED_DIR, |text| Ok(PathBuf::from(text)))?;
        match (rank, size, address, secret) {
            (None, None, ..) => launchers::detect(&self.foreign, interface, folder, || {
                std::fs::File::open("/dev/tty").is_ok()
            }),
            (Some(rank), Some(size), Some(address), Some(secret)) => {
                ensure!(rank < size, InvalidArgument, "{RANK}={rank} must be below {SIZE}={size}");
                Ok(Some(Job { rank, size, meeting: Meeting::Given { address, secret }, launcher }))
            }
            (rank, size, address, secret) => {
                let unset = [
                    rank.is_none().then_some(RANK),
                    size.is_none().then_some(SIZE),
                    address.is_none().then_some(ADDR),
                    secret.is_none().then_some(SECRET),
                ];
                let unset = unset.into_iter().flatten().collect::<Vec<_>>().join(" and ");
                bail!(InvalidArgument, "to join a job by hand, also set {unset}")
            }
        }
    }

    fn rdma(&mut self) -> Result<Rdma> {
        let mut byte = |name, range| {
            self.take(name, within(parse_number, range)).map(|it| it.map(|it| it as u8))
        };
        Ok(Rdma {
            port: byte(RDMA_PORT, 1..=255)?,
            gid_index: byte(RDMA_GID_INDEX, 0..=255)?,
            service_level: byte(RDMA_SERVICE_LEVEL, 0..=15)?.unwrap_or(0),
            traffic_class: byte(RDMA_TRAFFIC_CLASS, 0..=255)?.unwrap_or(0),
            devices: self.take(RDMA_DEVICE, parse_devices)?.unwrap_or_default(),
            nearest: Vec::new(),
            pkey: self.take(RDMA_PKEY, within(parse_number, 1..=0xffff))?.map(|it| it as u16),
            mtu: self.take(RDMA_MTU, parse_mtu)?.unwrap_or(Rdma::default().mtu),
        })
    }

    fn warnings(&self) -> Vec<String> {
        let warn = |name: &String| {
            let nearest = self.known.iter().min_by_key(|known| strsim::levenshtein(name, known));
            let (name, nearest) = (name.escape_debug(), nearest.unwrap_or(&RANK));
            format!("{name} is not a setting and is ignored; the nearest is {nearest}")
        };
        self.unread.keys().map(warn).collect()
    }
}

#[cfg(test)]
mod tests;
