//! The benchmarks of collectives. As with transfers, `--touch` gives every call its own data. Without
//! it the result of the last timed call is checked. A last call with fresh data always is.

use tensorlane::binding::{Kind, Operation};
use tensorlane::{Group, Result};

use super::buffers::{Buffers, Call, Layout, OnGpu, Registered, on_heap};
use super::case::{Case, Pace, Timing};
use super::overlap::{self, Work};
use super::values::{Cycle, Reduction};
use crate::bench::kinds::{Bench, Mode};
use crate::job::Device;

/// Where in the cycle each member's elements start, when they are only moved.
const MEMBER_STRIDE: usize = 67;

pub fn run(case: Case<'_>, group: &Group, kind: Kind) -> Result<Timing> {
    let plan = case.plan;
    if kind == Kind::Barrier {
        return if plan.overlap {
            overlap::run(case, |case, work| started_barriers(case, group, work))
        } else {
            case.time(case.together(1), |_, calls| (0..calls).try_for_each(|_| group.barrier()))
        };
    }
    let collective = Collective::new(case, group, kind);
    let layout = &collective.layout;
    let on_host = |case: Case<'_>, work| {
        collective.time(case, &mut Registered::new(case.world, layout, work)?)
    };
    match (plan.device, plan.mode) {
        _ if plan.overlap => overlap::run(case, |case, work| on_host(case, Some(work))),
        (Device::Gpu, _) => collective.time(case, &mut OnGpu::new(case.world, layout)?),
        (_, Mode::Foreign) => collective.time(case, &mut *on_heap(plan, layout)?),
        _ => on_host(case, None),
    }
}

fn started_barriers(case: Case<'_>, group: &Group, work: Work) -> Result<Timing> {
    case.time(Pace::of(1), |_, _| {
        let barrier = group.start_barrier()?;
        work.run();
        barrier.wait()
    })
}

/// One member's part in a collective.
struct Collective<'a> {
    group: &'a Group,
    /// Without counts. The forms with them get equal ones.
    bench: Bench,
    operation: Operation,
    counts: Option<Vec<usize>>,
    layout: Layout,
    /// The elements of each member's part, or of the whole tensor if it is not divided.
    part: usize,
    reduction: Option<Reduction>,
    input: Cycle,
    /// Of a reduction.
    result: Option<Cycle>,
    locations: Option<Cycle>,
}

/// What has happened to the buffers.
#[derive(Clone, Copy, Default)]
struct History {
    /// How often they have been written, which is where in their cycles the elements start.
    writes: usize,
    calls_since_write: usize,
    /// That of the last call.
    root: usize,
}

impl<'a> Collective<'a> {
    fn new(case: Case<'_>, group: &'a Group, kind: Kind) -> Self {
        let plan = case.plan;
        let bench = plan.bench.with_equal_parts();
        let members = group.ranks().len();
        let elements = case.bytes / plan.dtype.width();
        let part = if bench.has_parts() { elements.div_ceil(members) } else { elements };
        let (input, output) = match bench {
            _ if plan.in_place => (None, vec![part]),
            Bench::Broadcast => (None, vec![part]),
            Bench::Allgather | Bench::Gather if kind.has_counts() => {
                (Some(part), vec![members * part])
            }
            Bench::Allgather | Bench::Gather => (Some(part), vec![members, part]),
            Bench::Reducescatter | Bench::Scatter => (Some(members * part), vec![part]),
            Bench::Alltoall => (Some(members * part), vec![members * part]),
            _ => (Some(part), vec![part]),
        };
        let needs_output = input.is_none() || bench == Bench::Scatter;
        let deals_counts = matches!(kind, Kind::ReduceScatterV | Kind::ScatterV | Kind::AllToAllV);
        let reduction =
            bench.reduces().then_some(Reduction { number: plan.dtype, op: plan.op, members });
        let combined = match bench {
            Bench::Scan => group.index() + 1,
            Bench::Exscan => group.index(),
            _ => members,
        };
        Self {
            group,
            bench,
            operation: Operation { kind, reduce: reduction.map(|it| it.op.reduce()), root: 0 },
            counts: deals_counts.then(|| vec![part; members]),
            layout: Layout { number: plan.dtype, input, output, needs_output },
            part,
            reduction,
            input: reduction
                .map_or_else(|| Cycle::arbitrary(plan.dtype), |it| it.contribution(group.index())),
            result: reduction.map(|it| it.result(combined)),
            locations: reduction.filter(|_| bench == Bench::Allreduceloc).map(Reduction::locations),
        }
    }

    /// Unless the plan fixes the root, it changes with each call, so that none can start before the
    /// last has arrived. A call takes the root and the others different times, so a sample then has
    /// each member as the root equally often.
    fn time(&self, case: Case<'_>, buffers: &mut (impl Buffers + ?Sized)) -> Result<Timing> {
        let members = self.group.ranks().len();
        let index = self.group.index();
        let touch = case.plan.touch;
        let fixed_root =
            case.plan.root.and_then(|root| self.group.ranks().iter().position(|&it| it == root));
        let rotates = self.bench.has_root() && fixed_root.is_none();
        // A sum in place is multiplied by the number of members each time, so it is written anew before
        // a float32 can overflow.
        let longest_run = match self.reduction.filter(|_| self.layout.input.is_none()) {
            Some(_) => 100 / members.next_power_of_two().ilog2() as usize,
            None => usize::MAX,
        };
        let call = |buffers: &mut _, history: &mut History, is_fresh: bool| {
            if rotates {
                history.root = if history.root + 1 == members { 0 } else { history.root + 1 };
            }
            if is_fresh || history.calls_since_write == longest_run {
                self.write(buffers, history)?;
            }
            let operation = Operation { root: history.root, ..self.operation };
            let gives_input = self.bench != Bench::Scatter || history.root == index;
            let counts = self.counts.as_deref().filter(|_| gives_input);
            Buffers::call(buffers, &Call { group: self.group, operation, counts, gives_input })?;
            history.calls_since_write += 1;
            if is_fresh { self.check(buffers, *history) } else { Ok(()) }
        };
        let mut history = History { root: fixed_root.unwrap_or(0), ..History::default() };
        call(buffers, &mut history, true)?;
        let pace = case.together(if rotates { members } else { 1 });
        let timing = case.time(pace, |_, calls| {
            (0..calls).try_for_each(|_| call(buffers, &mut history, touch))
        })?;
        self.check(buffers, history)?;
        call(buffers, &mut history, true).map(|()| timing)
    }

    fn write(&self, buffers: &mut (impl Buffers + ?Sized), history: &mut History) -> Result<()> {
        let index = self.group.index();
        history.writes += 1;
        history.calls_since_write = 0;
        match self.bench {
            Bench::Broadcast if history.root != index => Ok(()),
            _ if self.bench == Bench::Broadcast || self.reduction.is_some() => {
                buffers.write(&self.input, history.writes)
            }
            _ => buffers.write(&self.input, history.writes + index * MEMBER_STRIDE),
        }
    }

    fn check(&self, buffers: &mut (impl Buffers + ?Sized), history: History) -> Result<()> {
        let History { writes: start, calls_since_write, root } = history;
        let index = self.group.index();
        let part = self.part;
        if !(Operation { root, ..self.operation }).has_result(index) {
            return Ok(());
        }
        let own_part = match self.bench {
            Bench::Reducescatter | Bench::Scatter | Bench::Alltoall => start + index * part,
            _ => start,
        };
        let is_repeated = self.layout.input.is_none() && calls_since_write > 1;
        let repeated =
            self.reduction.filter(|_| is_repeated).map(|it| it.result_again(calls_since_write - 1));
        buffers.check(&|result, locations| {
            self.locations.as_ref().map_or(Ok(()), |it| it.check(start, part, locations))?;
            match (self.bench, repeated.as_ref().or(self.result.as_ref())) {
                (_, Some(combined)) => combined.check(own_part, part, result),
                (Bench::Broadcast, _) => self.input.check(start, part, result),
                (Bench::Scatter, _) => {
                    self.input.check(own_part + root * MEMBER_STRIDE, part, result)
                }
                _ => (0..self.group.ranks().len()).try_for_each(|member| {
                    let len = part * self.layout.number.width();
                    let theirs = result.get(member * len..(member + 1) * len).unwrap_or_default();
                    self.input.check(own_part + member * MEMBER_STRIDE, part, theirs)
                }),
            }
        })
    }
}
