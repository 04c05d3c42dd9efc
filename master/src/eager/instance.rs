//! An op or a function, planned for given argument types and devices, and registered with its
//! workers.

use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;
use tensorlane_base::{Rank, Result, Wait, ensure, error};
use tensorlane_formats::proto::{GraphDef, NodeDef, encode_graph};
use tensorlane_graph::eager::{self, Argument, Reach};
use tensorlane_graph::{Target, TypeCode, ops};
use tensorlane_tensor::DeviceName;
use tensorlane_worker::protocol::MASTER;

use super::handle::{DeviceId, Handle};
use crate::Session;
use crate::registration::Registration;

/// An op or a function, with its attributes and its device.
#[derive(Clone, Debug, Default)]
pub struct Op {
    def: NodeDef,
    is_gathered: bool,
    /// Caches the encoding of `def`, and whether the op's device follows its arguments.
    identity: OnceLock<(Arc<[u8]>, bool)>,
}

impl Op {
    /// The op's definition. Only its op name, attributes and device are used.
    pub fn def_mut(&mut self) -> &mut NodeDef {
        self.identity.take();
        &mut self.def
    }

    /// Makes the op send its results to the master's device.
    pub fn gather(&mut self) {
        self.is_gathered = true;
    }

    pub(super) fn title(&self) -> &str {
        &self.def.op
    }

    fn identity(&self) -> &(Arc<[u8]>, bool) {
        self.identity.get_or_init(|| {
            let bytes =
                encode_graph(&GraphDef { node: vec![self.def.clone()], ..GraphDef::default() });
            let is_open = |it: DeviceName| it.job.is_none() && it.task.is_none();
            (bytes.into(), self.def.device.parse().is_ok_and(is_open))
        })
    }
}

/// The cache key of an [`Instance`]: everything that its plan depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct InstanceKey {
    op: Arc<[u8]>,
    is_gathered: bool,
    arguments: SmallVec<[Argument; 4]>,
    /// The devices that the arguments choose: all those of a packed argument, or else one.
    homes: SmallVec<[DeviceId; 2]>,
    /// Whether `homes` came from a packed argument.
    is_packed: bool,
}

impl InstanceKey {
    pub fn of(op: &Op, inputs: &[&Handle]) -> Self {
        let (bytes, follows) = op.identity();
        let preference = |it: &&&Handle| (it.parts().is_empty(), it.code() != TypeCode::RESOURCE);
        let held = inputs.iter().filter(|it| *follows && it.local_tensor().is_none());
        let leader = held.min_by_key(preference);
        let homes = match leader {
            Some(it) => {
                it.home().into_iter().chain(it.parts().iter().flat_map(Handle::home)).collect()
            }
            None => [DeviceId::CALLER].into_iter().collect(),
        };
        let arguments = inputs.iter().map(|it| it.as_argument()).collect();
        let is_packed = leader.is_some_and(|it| !it.parts().is_empty());
        Self { op: bytes.clone(), is_gathered: op.is_gathered, arguments, homes, is_packed }
    }

    /// The key for a function whose resource arguments are on its own device, and whose other
    /// arguments may be anywhere.
    pub fn of_function(op: &Op, session: &Session) -> Result<Self> {
        let codes = eager::parameters(&session.graph.lock().graph, &op.def)?;
        let codes = codes.ok_or_else(|| error!(NotFound, "no function has that name"))?;
        let mut key = Self::of(op, &[]);
        let device = key.devices(op, session)?.remove(0);
        let all = session.target().devices;
        let rank = all.iter().position(|it| *it == device || it.gpu() == device).unwrap_or(MASTER);
        let reach =
            |code| if code == TypeCode::RESOURCE { Reach::Only(rank) } else { Reach::Anywhere };
        key.arguments.extend(codes.into_iter().map(|code| Argument { code, reach: reach(code) }));
        Ok(key)
    }

    /// Whether to cache the instance. An op with a large attribute, such as a constant, would take
    /// too much memory.
    pub fn is_small(&self) -> bool {
        self.op.len() <= 64 << 10
    }

    fn devices(&self, op: &Op, session: &Session) -> Result<Vec<DeviceName>> {
        let names_gpu = op.def.device.parse().is_ok_and(|it: DeviceName| it.is_gpu());
        if names_gpu || self.homes.iter().any(|it| it.is_gpu) {
            session.learn_gpus()?;
        }
        let target = session.target();
        let is_function = session.graph.lock().graph.function(op.title()).is_some();
        let all = Vec::from_iter(target.all_devices());
        let device = |home: &DeviceId| match (&*op.def.device, home.device(target.devices)) {
            ("", home) => Ok(home),
            (name, home) => ops::find_device(name, &home, &all).map(|index| all[index].clone()),
        };
        self.homes.iter().take(if is_function { 1 } else { usize::MAX }).map(device).collect()
    }
}

/// The type and location of one of an instance's results.
pub struct ResultInfo {
    pub code: TypeCode,
    pub home: DeviceId,
    /// The partition that computes it.
    pub partition: usize,
    /// Its index among that partition's results.
    pub index: usize,
}

/// An instantiated op or function. Dropping it releases its partitions on the workers.
pub struct Instance {
    pub(super) name: Arc<str>,
    pub(super) arguments: SmallVec<[Argument; 4]>,
    pub(super) registration: Registration,
    /// For each partition, the indexes of the arguments that it takes.
    pub(super) takes: Vec<Vec<usize>>,
    /// If the op is replicated, the results of each replica in turn.
    pub(super) results: Vec<ResultInfo>,
    /// The number of replicas, if the op runs on each device of a packed argument.
    pub(super) copies: Option<usize>,
}

impl Instance {
    pub(super) fn new(
        op: &Op,
        key: &InstanceKey,
        session: &Session,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let devices = key.devices(op, session)?;
        // An op that follows its input to a GPU may have no kernel there.
        let target = Target { soft: op.def.device.is_empty(), ..session.target() };
        let library = session.graph.lock().graph.functions_alone();
        let is_spread = key.is_packed && library.function(op.title()).is_none();
        ensure!(
            !(is_spread && op.is_gathered),
            InvalidArgument,
            "packed results cannot be gathered"
        );
        let plan =
            eager::plan(&library, (&op.def, &devices), &key.arguments, &target, op.is_gathered)?;

        let mut takes = Vec::new();
        let mut results = Vec::new();
        for (at, part) in plan.partitions.iter().enumerate() {
            takes.push(eager::ports(part, ops::ARG)?.into_iter().map(|it| it.0).collect());
            for (index, (overall, is_gpu)) in
                eager::ports(part, ops::RETVAL)?.into_iter().enumerate()
            {
                let code = plan.results[overall];
                let home = DeviceId { rank: part.device, is_gpu };
                results.push((overall, ResultInfo { code, home, partition: at, index }));
            }
        }
        results.sort_unstable_by_key(|it| it.0);
        let (registration, ()) =
            Registration::new(&session.lifetime, &plan.partitions, || Ok(()), wait)?;
        Ok(Self {
            name: op.title().into(),
            arguments: key.arguments.clone(),
            registration,
            takes,
            results: results.into_iter().map(|it| it.1).collect(),
            copies: is_spread.then_some(devices.len()),
        })
    }

    /// Fails unless `inputs` match the arguments that the instance was planned for.
    pub(super) fn check(&self, inputs: &[&Handle]) -> Result<()> {
        let want = self.arguments.len();
        let got = inputs.len();
        ensure!(want == got, InvalidArgument, "it takes {want} inputs, but was given {got}");
        for (index, (want, input)) in self.arguments.iter().zip(inputs).enumerate() {
            let code = want.code;
            let got = input.code();
            ensure!(code == got, InvalidArgument, "input {index} must be {code}, but is {got}");
            let is_foreseen = want.reach == Reach::Packed || input.parts().is_empty();
            ensure!(
                is_foreseen,
                InvalidArgument,
                "input {index} is packed; call the function by its name instead"
            );
        }
        Ok(())
    }

    pub(super) fn workers(&self) -> &Arc<[Rank]> {
        &self.registration.workers
    }
}
