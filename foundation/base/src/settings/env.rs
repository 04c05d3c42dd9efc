//! From the environment's text to [`Settings`].

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::launchers::{Detected, LaunchEnvironment, ancestors};
use super::names::*;
use super::transport::parse_transport;
use super::values::{
    TIMEOUTS, YEAR, bytes_within, parse_bytes, parse_devices, parse_duration, parse_gpu_path,
    parse_level, parse_mtu, parse_number, parse_subnets, within,
};
use super::{Binding, Faults, Job, Meeting, Ports, Rdma, Settings, SoftRoce};
use crate::{Context, Error, Result, bail, ensure};

/// Unlike our own variables, this one is meaningful when empty: it hides every GPU.
pub(super) const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
const MIN_OFFER_LIMIT: usize = 1024;
const MAX_COPY_THREADS: usize = 16;

impl Settings {
    /// Reads this process's environment. Also returns a warning for each unknown variable.
    pub fn from_env() -> Result<(Self, Vec<String>)> {
        Self::parse(std::env::vars_os())
    }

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
            link_timeout: vars.take(LINK_TIMEOUT, within(parse_duration, TIMEOUTS))?,
            join_timeout: vars
                .take(JOIN_TIMEOUT, within(parse_duration, TIMEOUTS))?
                .unwrap_or(default.join_timeout),
            join_timeout_source: default.join_timeout_source,
            arena_limit: vars.take(ARENA_LIMIT, bytes_within(2 << 20..=1 << 50))?,
            gpu: vars.take(GPU, within(parse_number, 0..=1023))?,
            local_rank: (vars.all.get("LOCAL_RANK").filter(|_| !inherits_torch_rank))
                .and_then(|text| text.parse().ok()),
            gpu_limit: vars.take(GPU_LIMIT, bytes_within(2 << 20..=1 << 50))?,
            gpu_path: vars.take(GPU_PATH, parse_gpu_path)?.unwrap_or(default.gpu_path),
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
            copy_threads: vars.take(COPY_THREADS, within(parse_number, 1..=MAX_COPY_THREADS))?,
            bind: vars.take(BIND, Binding::parse)?.unwrap_or(default.bind),
            visible_gpus: (vars.all.get(VISIBLE_GPUS))
                .map(|list| list.split(',').map(|entry| entry.trim().into()).collect()),
            rdma: vars.rdma()?,
            soft_roce: SoftRoce {
                faults: vars.take(SOFT_ROCE_FAULTS, Faults::parse)?,
                pcap: vars.take(SOFT_ROCE_PCAP, |text| Ok(text.into()))?,
            },
        };
        vars.take(SOFT_ROCE_DEVICE, |_| Ok(()))?;
        settings.given.extend(vars.known.iter().filter(|&&name| vars.all.contains_key(name)));
        if settings.job.as_ref().is_some_and(Job::is_pytorchs) {
            settings.keep_cpu_mask();
        }
        Ok((settings, vars.warnings()))
    }
}

/// The environment while it is parsed. A `TENSORLANE_` variable still unread at the end is unknown.
struct Variables {
    unread: BTreeMap<String, String>,
    known: Vec<&'static str>,
    /// The whole environment.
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
        let environment = LaunchEnvironment {
            ours: self.our_job()?,
            folder: self.take(SHARED_DIR, |text| Ok(PathBuf::from(text)))?,
            variables: &self.all,
            names_interface,
            has_terminal: &|| std::fs::File::open("/dev/tty").is_ok(),
            ancestors: &ancestors,
        };
        Ok(environment.detect())
    }

    /// The job that our own variables describe.
    fn our_job(&mut self) -> Result<Option<Job>> {
        let text = |text: &str| Ok::<_, Error>(text.to_owned());
        let rank = self.take(RANK, parse_number)?;
        let size = self.take(SIZE, within(parse_number, 1..=MAX_RANKS))?;
        // A single rank needs no address and no secret.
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
            traffic_class: byte(RDMA_TRAFFIC_CLASS, 0..=255)?,
            devices: self.take(RDMA_DEVICE, parse_devices)?.unwrap_or_default(),
            nearest: Vec::new(),
            beside_gpu: None,
            subnets: self.take(RDMA_SUBNET, parse_subnets)?.unwrap_or_default(),
            queue_pairs: self.take(RDMA_QUEUE_PAIRS, within(parse_number, 1..=MAX_QUEUE_PAIRS))?,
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
