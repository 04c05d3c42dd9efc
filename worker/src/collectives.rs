//! TensorFlow's collective ops.
//!
//! Each instance has its own message names, so instances match in any order. If the whole group is
//! in one step, they use that step's channel. Otherwise the members find each other once, in a
//! group rendezvous at rank 0, and use the group's own channel. Any failure poisons that channel
//! until the next reset.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tensorlane_base::{Cancel, Context, Rank, Result, Wait, bail, ensure, error};
use tensorlane_collective::{Group, Reduce, digest};
use tensorlane_graph::{Node, PartialShape, ops};
use tensorlane_rendezvous_rdma::{Endpoint, StepId};
use tensorlane_tensor::{Allocator, DType, Element, Tensor, raw};

use crate::value::Value;

const MAX_GROUPS: usize = 1 << 16;

/// The collective groups that a worker belongs to.
#[derive(Default)]
pub struct Groups {
    by_members: Mutex<HashMap<Vec<Rank>, Arc<Group>>>,
    /// The number of resets so far, and the members of each group that spans steps, by group key. A
    /// reset clears the groups.
    spanning: Mutex<(u64, HashMap<i64, Vec<Rank>>)>,
    /// The channel and name of each running instance.
    open: Mutex<HashSet<(StepId, String)>>,
}

/// What a collective op needs from the step that runs it.
pub struct StepContext<'a> {
    pub id: StepId,
    pub endpoint: &'a Endpoint,
    pub groups: &'a Groups,
    pub cancel: &'a Cancel,
    pub is_eager_call: bool,
    /// The device's position among all devices, which orders the members of a group.
    pub device_index: usize,
}

enum Kind {
    Reduce { merge: Reduce, divides: bool },
    Gather,
    Send,
    Receive(DType, PartialShape),
}

pub struct Collective {
    kind: Kind,
    /// The group size, group key and instance key. `None` for V2 ops, which take them as inputs.
    keys: Option<[i64; 3]>,
    /// The members of the group that run in the same step.
    members: Vec<Rank>,
    timeout: Option<Duration>,
}

impl Collective {
    pub fn of(node: &Node) -> Result<Self> {
        let attrs = &node.attrs;
        let op = node.op.strip_suffix("V2");
        let kind = match op.unwrap_or(&node.op) {
            "CollectiveReduce" => Kind::Reduce {
                merge: match attrs.get("merge_op")? {
                    "Add" => Reduce::Sum,
                    "Mul" => Reduce::Product,
                    "Min" => Reduce::Min,
                    "Max" => Reduce::Max,
                    other => {
                        bail!(InvalidArgument, "merge_op is '{other}', not Add, Mul, Min or Max")
                    }
                },
                divides: match attrs.get("final_op")? {
                    "Id" => false,
                    "Div" => true,
                    other => bail!(InvalidArgument, "final_op is '{other}', not Id or Div"),
                },
            },
            "CollectiveGather" => Kind::Gather,
            "CollectiveBcastSend" => Kind::Send,
            _ => Kind::Receive(
                node.output_dtype(0)?,
                attrs.get_or("shape", PartialShape::default())?,
            ),
        };
        let keys = || {
            Result::<_>::Ok([
                attrs.get("group_size")?,
                attrs.get("group_key")?,
                attrs.get("instance_key")?,
            ])
        };
        let seconds = attrs.get_or("timeout_seconds", 0f32)?;
        Ok(Self {
            kind,
            keys: op.is_none().then(keys).transpose()?,
            members: attrs
                .get_or::<&[i64]>(ops::MEMBERS, &[])?
                .iter()
                .map(|&it| it as Rank)
                .collect(),
            timeout: Duration::try_from_secs_f32(seconds).ok().filter(|it| !it.is_zero()),
        })
    }

    /// Blocks until the collective ends. `path` holds the iteration numbers of the enclosing loops.
    pub fn run(&self, inputs: Vec<Value>, step: &StepContext<'_>, path: &str) -> Result<Tensor> {
        let mut inputs = inputs.into_iter();
        let groups = step.groups;
        let mut next = || inputs.next().unwrap_or_default();
        let given = if let Kind::Receive(..) = self.kind { None } else { Some(next().tensor()?) };
        let [size, key, instance] = match self.keys {
            Some(keys) => keys,
            None => [next().int()?, next().int()?, next().int()?].map(i64::from),
        };
        let shape = match (&given, &self.kind) {
            (Some(input), _) => input.shape().to_vec(),
            (None, Kind::Receive(_, declared)) if self.keys.is_some() => whole(declared)?,
            (None, _) => whole(&next().shape()?)?,
        };
        let wait = Wait::new(self.timeout, Some(step.cancel));
        let (members, channel) =
            self.members(size, key, step, wait).context(|| format!("group {key}"))?;
        let name = format!("g{key}i{instance}{path}");
        let title = format!("instance {instance} of group {key}");
        let divides = matches!(self.kind, Kind::Reduce { divides: true, .. });
        let terms = format!("shape {shape:?}{}", if divides { ", final_op Div" } else { "" });
        let group = groups.resolve(members, step, wait)?;
        let group = group.instance(&title, &terms, channel, name.clone());

        let in_flight = (channel, name);
        let is_free = groups.open.lock().insert(in_flight.clone());
        ensure!(
            is_free,
            InvalidArgument,
            "instance {instance} of group {key} is already under way on this worker"
        );
        let outcome = self.exchange(&group, given, &shape, step.endpoint, wait);
        groups.open.lock().remove(&in_flight);
        match channel == step.id {
            true => outcome,
            false => {
                outcome.context(|| format!("group {key} is poisoned until the server is reset"))
            }
        }
    }

    fn members(
        &self,
        size: i64,
        key: i64,
        step: &StepContext<'_>,
        wait: Wait<'_>,
    ) -> Result<(Vec<Rank>, StepId)> {
        let endpoint = step.endpoint;
        let known = &step.groups.spanning;
        let here = self.members.len();
        let ranks = endpoint.size();
        let fits = usize::try_from(size).ok().filter(|size| (1..=ranks).contains(size));
        let size = fits.ok_or_else(|| {
            error!(InvalidArgument, "its size is {size}, but there are {ranks} devices")
        })?;
        if size == 1 {
            return Ok((vec![endpoint.rank()], step.id));
        }
        ensure!(here <= size, InvalidArgument, "its size is {size}, but {here} devices run it");
        if here == size {
            return Ok((self.members.clone(), step.id));
        }
        // A group cannot span eager calls: they could be reordered, or one could fail unnoticed by
        // the others.
        ensure!(
            !step.is_eager_call,
            InvalidArgument,
            "its size is {size}, but {here} devices run it in this call; give it a packed handle, \
             or put all its members in one function"
        );
        let (resets, found) = {
            let known = known.lock();
            (known.0, known.1.get(&key).filter(|members| members.len() == size).cloned())
        };
        let name = format!("\0{key} {resets}");
        let hash = digest(name.as_bytes());
        let group_rendezvous = || endpoint.meet_group(hash as i64, size, step.device_index, wait);
        let members = found.map_or_else(group_rendezvous, Ok)?;
        let mut known = known.lock();
        if known.0 == resets {
            known.1.insert(key, members.clone());
        }
        let channel = endpoint.group_channel(&name, &members, None)?;
        Ok((members, channel))
    }

    fn exchange(
        &self,
        group: &Group,
        given: Option<Tensor>,
        shape: &[usize],
        memory: &dyn Allocator,
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        let size = group.ranks().len();
        match (&self.kind, given) {
            (&Kind::Reduce { merge, divides }, Some(input)) => {
                let is_integer = matches!(input.dtype(), DType::I32 | DType::I64);
                if divides && merge == Reduce::Sum && !is_integer {
                    return group.all_reduce(&input, Reduce::Mean, wait);
                }
                let merged = group.all_reduce(&input, merge, wait)?;
                if divides { divide(&merged, size, memory) } else { Ok(merged) }
            }
            (Kind::Gather, Some(input)) => {
                let (&rows, rest) = input
                    .shape()
                    .split_first()
                    .ok_or_else(|| error!(InvalidArgument, "it cannot gather scalars"))?;
                group
                    .all_gather(&input, wait)?
                    .reshape([&[rows.saturating_mul(size)], rest].concat())
            }
            (Kind::Send, Some(input)) => {
                group.broadcast_from_any(Some(&input), input.dtype(), input.shape(), wait)
            }
            (Kind::Receive(dtype, _), _) => group.broadcast_from_any(None, *dtype, shape, wait),
            _ => bail!(Internal, "it has no input"),
        }
    }
}

fn whole(shape: &PartialShape) -> Result<Vec<usize>> {
    let dims = shape.whole().map(|dims| dims.to_vec());
    dims.ok_or_else(|| error!(InvalidArgument, "its shape {shape} is not fully known"))
}

impl Groups {
    /// Forgets the groups that span steps, so their keys can be reused. All workers must reset
    /// together.
    pub fn reset(&self) {
        let mut spanning = self.spanning.lock();
        *spanning = (spanning.0 + 1, HashMap::default());
    }

    pub fn resets(&self) -> u64 {
        self.spanning.lock().0
    }

    /// For a worker that has restarted, and so has missed them.
    pub fn set_resets(&self, count: u64) {
        self.spanning.lock().0 = count;
    }

    fn resolve(
        &self,
        members: Vec<Rank>,
        step: &StepContext<'_>,
        wait: Wait<'_>,
    ) -> Result<Arc<Group>> {
        let known = self.by_members.lock().get(&members).cloned();
        match known {
            Some(group) if !group.is_outdated()? => return Ok(group),
            Some(_) => drop(self.by_members.lock().remove(&members)),
            None => {}
        }
        let group = Arc::new(Group::new(step.endpoint, "", &members, wait)?);
        let mut all = self.by_members.lock();
        if all.len() >= MAX_GROUPS {
            all.clear();
        }
        Ok(all.entry(members).or_insert(group).clone())
    }
}

fn divide(tensor: &Tensor, by: usize, memory: &dyn Allocator) -> Result<Tensor> {
    fn each<T: Element>(
        tensor: &Tensor,
        memory: &dyn Allocator,
        divide: impl Fn(T) -> T,
    ) -> Result<Tensor> {
        let mut quotients = raw::scratch(memory, tensor.shape())?;
        quotients
            .as_mut_slice()
            .iter_mut()
            .zip(tensor.as_slice()?)
            .for_each(|(to, &it)| *to = divide(it));
        Ok(quotients.freeze())
    }
    use tensorlane_tensor::{bf16, f16};
    match tensor.dtype() {
        DType::I32 => each(tensor, memory, |it: i32| it / by as i32),
        DType::I64 => each(tensor, memory, |it: i64| it / by as i64),
        DType::F16 => each(tensor, memory, |it: f16| f16::from_f32(it.to_f32() / by as f32)),
        DType::BF16 => each(tensor, memory, |it: bf16| bf16::from_f32(it.to_f32() / by as f32)),
        DType::F32 => each(tensor, memory, |it: f32| it / by as f32),
        _ => each(tensor, memory, |it: f64| it / by as f64),
    }
}
