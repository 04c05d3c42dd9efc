//! InfiniBand and RoCE devices, through libibverbs.
//!
//! The bindings load the library at run time, so a program starts without it. [`Survey`] says what
//! a machine has and what would be used; [`provider`] uses it.

mod completions;
mod connector;
mod context;
mod info;
mod memlock;
mod nic;
mod queue;
mod receives;
mod registration;
mod resources;
mod select;
mod sizes;
mod tuning;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, ErrorKind, Rank, Result, Settings, Transport, error};
use tensorlane_transport::Capabilities;

pub use self::info::{DeviceInfo, Gid, GidKind, Link, PortInfo, PortState, Problem};
pub use self::memlock::{REMEDY as MEMLOCK_REMEDY, limit as locked_memory_limit};
use self::nic::Nic;
pub use self::select::{Choice, Verdict};
use crate::rc::{Opened, Profile, Reliable};

/// A machine's RDMA devices, and which of them the settings select.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// Every device that libibverbs lists.
    pub devices: Vec<(DeviceInfo, Verdict)>,
    /// Why the transport cannot be used, if it cannot.
    pub obstacle: Option<Problem>,
    /// A limit of this process that kept a device from being used.
    #[serde(skip)]
    limit: Option<Error>,
}

impl Survey {
    /// Opens every device, and makes trial queues on those that would be used.
    pub fn take(settings: &Settings) -> Self {
        Self::open(settings).0
    }

    /// Fails if the transport cannot be used.
    pub fn check(&self) -> Result<()> {
        let Some(problem) = &self.obstacle else { return Ok(()) };
        Err(self.limit.clone().unwrap_or_else(|| error!(FailedPrecondition, "{problem}")))
    }

    /// Whether a port that could be used is only waiting for its link or its subnet manager.
    fn has_inactive_port(&self) -> bool {
        let usable =
            self.devices.iter().filter(|(device, _)| device.max_reads > 0 && !device.iwarp);
        usable.flat_map(|it| &it.0.ports).any(|port| port.state != PortState::Active)
    }

    fn open(settings: &Settings) -> (Self, Vec<Nic>) {
        let listed = match context::open_all() {
            Ok(listed) if !listed.is_empty() => listed,
            none => {
                let cause = none.err();
                let obstacle = Some(why_none(cause.as_ref()));
                let limit = cause.as_ref().and_then(as_limit);
                return (Self { devices: Vec::new(), obstacle, limit }, Vec::new());
            }
        };
        memlock::raise();
        let query =
            |(name, context): (String, std::io::Result<Arc<context::Context>>)| match context
                .and_then(|context| Ok((context.query(&name)?, context)))
            {
                Ok((device, context)) => (device, Ok(context)),
                Err(cause) => (DeviceInfo { name, ..DeviceInfo::default() }, Err(cause)),
            };
        let (devices, contexts): (Vec<_>, Vec<_>) = listed.into_iter().map(query).unzip();
        let rdma = &settings.rdma;
        let mut nics = Vec::new();
        let mut limit = contexts.iter().find_map(|it| as_limit(it.as_ref().err()?));
        let mut verdicts = select::select(&devices, rdma, |index, choice, is_near| {
            let context = contexts[index].as_ref().expect("a device with ports is open").clone();
            let nic = Nic::new(context, &devices[index], choice, is_near, settings);
            if let Err(error) = &nic
                && error.kind() == ErrorKind::ResourceExhausted
            {
                limit = Some(error.clone().context(&devices[index].name));
            }
            let remedy = "check `dmesg`, and the limits that the job has from its cgroup";
            nic.map(|nic| nics.push((index, nic))).map_err(|error| Problem::new(error, remedy))
        });
        for (verdict, context) in verdicts.iter_mut().zip(&contexts) {
            if let (Verdict::Unusable(problem), Err(cause)) = (verdict, context) {
                let remedy = match cause.raw_os_error() {
                    Some(libc::EOPNOTSUPP) => "install rdma-core 32 or later, which can list GIDs",
                    _ => "give this user, or this container, access to /dev/infiniband",
                };
                *problem = Problem::new(format_args!("it cannot be opened: {cause}"), remedy);
            }
        }
        let obstacle = select::obstacle(&devices, &verdicts, rdma);
        // In the order of their names, which is the same on every host whatever a rank's share.
        nics.sort_by_key(|it| it.0);
        let nics = nics.into_iter().map(|it| it.1).collect();
        (Self { devices: devices.into_iter().zip(verdicts).collect(), obstacle, limit }, nics)
    }
}

fn as_limit(cause: &std::io::Error) -> Option<Error> {
    let is_limit = cause.kind() == std::io::ErrorKind::QuotaExceeded;
    is_limit.then(|| error!(ResourceExhausted, "cannot open an RDMA device: {cause}"))
}

fn why_none(cause: Option<&std::io::Error>) -> Problem {
    if let Some(limit) = cause.and_then(as_limit) {
        return Problem::new(limit, "raise that limit");
    }
    match cause.and_then(std::io::Error::raw_os_error) {
        Some(libc::EOPNOTSUPP) => Problem::new(
            "libibverbs.so.1 cannot be loaded",
            "install rdma-core; on Debian, libibverbs1 and ibverbs-providers",
        ),
        _ => Problem::new(
            "there is no RDMA device",
            "if this host has one, load its driver and ib_uverbs, install ibverbs-providers, and \
             give a container /dev/infiniband",
        ),
    }
}

const PROFILE: Profile =
    Profile { transport: Transport::Verbs, capabilities: Capabilities::NIC, is_hardware: true };

/// A survey opens every device, so one that found no active port answers for this long.
const SURVEY_PAUSE: Duration = Duration::from_millis(500);

/// The `verbs` provider of `rank`. If no port is active at first, it hopes for one for the peer timeout.
pub fn provider(rank: Rank, settings: &Settings) -> Result<Reliable> {
    let kept = settings.clone();
    let start = Instant::now();
    let mut last_failure: Option<(Instant, Error)> = None;
    Reliable::new(PROFILE, rank, settings, move || {
        if let Some((_, error)) = last_failure.as_ref().filter(|it| it.0.elapsed() < SURVEY_PAUSE) {
            return Err(error.clone());
        }
        let (survey, nics) = Survey::open(&kept);
        let may_pass = survey.has_inactive_port() && start.elapsed() < kept.transport_timeout();
        match survey.check() {
            Err(error) if may_pass && error.kind() == ErrorKind::FailedPrecondition => {
                let error = error!(Unavailable, "{error}");
                last_failure = Some((Instant::now(), error.clone()));
                return Err(error);
            }
            checked => checked?,
        }
        let skipped = survey.devices.iter().filter_map(|(device, verdict)| match verdict {
            Verdict::Unusable(problem) => Some(format!("{} is skipped: {problem}", device.name)),
            _ => None,
        });
        Ok(Opened {
            devices: nics.into_iter().map(|nic| Box::new(nic) as _).collect(),
            left_out: skipped.collect(),
        })
    })
}
