//! From the environment's text to [`Settings`].

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;

use super::launchers::{Detected, Surroundings, lineage};
use super::*;
use crate::{Context, Error, bail, ensure, error};

/// Unlike our own variables, it means something when it is empty.
pub(super) const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
const MIN_OFFER_LIMIT: usize = 1024;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
pub(super) const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(100)..=YEAR;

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

fn parse_level(text: &str) -> Result<LevelFilter> {
    match &*text.to_ascii_lowercase() {
        "off" => Ok(LevelFilter::OFF),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        _ => bail!(InvalidArgument, "expected off, info or debug"),
    }
}

fn parse_duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| error!(InvalidArgument, "expected a time with its unit, such as 500ms or 5s"))
}

pub(super) fn parse_number(text: &str) -> Result<usize> {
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

impl Settings {
    pub(super) fn parse(
        all: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<String>)> {
        let mut vars = Variables::new(all);
        let default = Self::default();
        let interface = vars.take(INTERFACE, |text| Ok(text.to_owned()))?;
        let Detected { job, inherits_torch_rank } = vars.job(interface.is_some())?;
        let mut settings = Self {
            job,
            inherits_torch_rank,
            given: BTreeSet::new(),
            transport: vars.take(TRANSPORT, parse_transport)?.flatten(),
            peer_timeout: vars
                .take(PEER_TIMEOUT, within(parse_duration, TIMEOUTS))?
                .unwrap_or(default.peer_timeout),
            join_timeout: vars
                .take(JOIN_TIMEOUT, within(parse_duration, TIMEOUTS))?
                .unwrap_or(default.join_timeout),
            join_timeout_source: default.join_timeout_source,
            arena_limit: vars.take(ARENA_LIMIT, bytes_within(2 << 20..=1 << 50))?,
            gpu_limit: vars.take(GPU_LIMIT, bytes_within(2 << 20..=1 << 50))?,
            stages_gpu: vars.take(GPU_PATH, parse_staging)?.unwrap_or(default.stages_gpu),
            offer_limit: vars
                .take(OFFER_LIMIT, within(parse_number, MIN_OFFER_LIMIT..=1 << 28))?
                .unwrap_or(default.offer_limit),
            dump_limit: vars.take(DUMP_LIMIT, parse_bytes)?.unwrap_or(default.dump_limit),
            interface,
            ports: vars.take(PORTS, Ports::parse)?.unwrap_or(default.ports),
            log: vars.take(LOG, parse_level)?.unwrap_or(default.log),
            max_read: vars.take(MAX_READ, bytes_within(1..=1 << 30))?.unwrap_or(default.max_read),
            spin: vars
                .take(SPIN, within(parse_duration, Duration::ZERO..=YEAR))?
                .unwrap_or(default.spin),
            bind: vars.take(BIND, Binding::parse)?.unwrap_or(default.bind),
            visible_gpus: (vars.all.get(VISIBLE_GPUS))
                .map(|list| list.split(',').map(|entry| entry.trim().into()).collect()),
            rdma: vars.rdma()?,
            soft_roce: SoftRoce {
                faults: vars.take(SOFT_ROCE_FAULTS, Faults::parse)?,
                pcap: vars.take(SOFT_ROCE_PCAP, |text| Ok(text.into()))?,
            },
        };
        settings.given.extend(vars.known.iter().filter(|&&name| vars.all.contains_key(name)));
        if settings.job.as_ref().is_some_and(Job::is_pytorchs) {
            settings.spare_cpu_mask();
        }
        Ok((settings, vars.warnings()))
    }
}

pub(super) fn within<T: Ord + Debug>(
    parse: fn(&str) -> Result<T>,
    range: RangeInclusive<T>,
) -> impl FnOnce(&str) -> Result<T> {
    move |text| bounded(parse(text)?, range, |it| format!("{it:?}"))
}

fn bytes_within(range: RangeInclusive<usize>) -> impl FnOnce(&str) -> Result<usize> {
    move |text| bounded(parse_bytes(text)?, range, show_bytes)
}

fn bounded<T: Ord>(value: T, range: RangeInclusive<T>, show: fn(T) -> String) -> Result<T> {
    let (min, max) = range.into_inner();
    ensure!(value >= min, InvalidArgument, "the least allowed is {}", show(min));
    ensure!(value <= max, InvalidArgument, "the most allowed is {}", show(max));
    Ok(value)
}

/// Our variables. Those that nobody has taken by the end are misspelt.
struct Variables {
    unread: BTreeMap<String, String>,
    known: Vec<&'static str>,
    /// Ours and everyone else's.
    all: BTreeMap<String, String>,
}

impl Variables {
    fn new(all: impl Iterator<Item = (OsString, OsString)>) -> Self {
        let text = |text: OsString| text.to_string_lossy().trim().to_owned();
        let all: BTreeMap<_, _> = all
            .map(|(name, value)| (text(name), text(value)))
            .filter(|(name, value)| !value.is_empty() || name == VISIBLE_GPUS)
            .collect();
        let mut unread = all.clone();
        unread.retain(|name, _| name.starts_with("TENSORLANE_"));
        Self { unread, known: Vec::new(), all }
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

    fn job(&mut self, names_interface: bool) -> Result<Detected> {
        let surroundings = Surroundings {
            ours: self.our_job()?,
            folder: self.take(SHARED_DIR, |text| Ok(PathBuf::from(text)))?,
            variables: &self.all,
            names_interface,
            has_terminal: &|| std::fs::File::open("/dev/tty").is_ok(),
            lineage: &lineage,
        };
        Ok(surroundings.detect())
    }

    /// The job that our own variables describe.
    fn our_job(&mut self) -> Result<Option<Job>> {
        let text = |text: &str| Ok::<_, Error>(text.to_owned());
        let rank = self.take(RANK, parse_number)?;
        let size = self.take(SIZE, within(parse_number, 1..=MAX_RANKS))?;
        // A rank that is alone meets nobody.
        let unneeded = (size == Some(1)).then(String::new);
        let address = self.take(ADDR, text)?.or(unneeded.clone());
        let secret = self.take(SECRET, text)?.or(unneeded);
        let launcher = self.take(LAUNCHER, text)?;
        match (rank, size, address, secret) {
            (None, None, ..) => Ok(None),
            (Some(rank), Some(size), Some(address), Some(secret)) => {
                ensure!(rank < size, InvalidArgument, "{RANK}={rank} must be below {SIZE}={size}");
                let meeting = Meeting::Given { address, secret: secret.as_str().into() };
                Ok(Some(Job { launcher, ..Job::new(rank, Some(size), meeting) }))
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
            let name = name.escape_debug();
            let nearest = nearest.unwrap_or(&RANK);
            format!("{name} is not a setting and is ignored; the nearest is {nearest}")
        };
        self.unread.keys().map(warn).collect()
    }
}
