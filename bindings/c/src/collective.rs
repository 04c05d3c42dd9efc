//! One collective call's arguments, and where its results go.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use tensorlane::binding::{Arguments, HostArray, Kind, Operation};
use tensorlane::{DType, Group, Reduce, Result};
use tensorlane_base::{bail, ensure};

use crate::arguments::{list, naturals, place_for};
use crate::array::{elements, elements_in, is_same, tl_array};
use crate::group::{GROUPS, or_poison, tl_group};
use crate::outputs::Outputs;
use crate::pending::{self, Transfer, tl_pending};
use crate::status::{call, tl_status};
use crate::tensor::{export, tl_tensor};

/// How a reduction combines the members' elements.
pub type tl_op = c_int;

/// Integers wrap around.
pub const TL_SUM: tl_op = 1;
pub const TL_PRODUCT: tl_op = 2;
/// NaN if any is. Of bools, whether all are true.
pub const TL_MIN: tl_op = 3;
/// NaN if any is. Of bools, whether any is true.
pub const TL_MAX: tl_op = 4;
/// Not for integers.
pub const TL_MEAN: tl_op = 5;
pub const TL_BAND: tl_op = 6;
pub const TL_BOR: tl_op = 7;
pub const TL_BXOR: tl_op = 8;

type Array = HostArray<'static>;

/// What the library is given. It is filled in place, since moving it would cost a small call a tenth of its time.
pub struct Call {
    operation: Operation,
    /// This member's index, and the group's size.
    index: usize,
    size: usize,
    input: Option<Array>,
    output: Option<Array>,
    counts: Option<Vec<usize>>,
    locations: Option<Array>,
    outputs: Option<Box<Outputs>>,
}

impl Call {
    #[inline(always)]
    fn new(group: &Group) -> Self {
        Self {
            operation: Operation::moving(Kind::Barrier, 0),
            index: group.index(),
            size: group.ranks().len(),
            input: None,
            output: None,
            counts: None,
            locations: None,
            outputs: None,
        }
    }

    #[inline(always)]
    pub fn moving(&mut self, kind: Kind, root: c_int) -> Result<&mut Self> {
        let last = self.size - 1;
        let is_member = (0..=last as c_int).contains(&root);
        ensure!(is_member, InvalidArgument, "root must be from 0 to {last}, but is {root}");
        self.operation = Operation::moving(kind, root as usize);
        Ok(self)
    }

    #[inline(always)]
    pub fn reducing(&mut self, kind: Kind, op: tl_op, root: c_int) -> Result<&mut Self> {
        self.moving(kind, root)?.operation.reduce = Some(match op {
            TL_SUM => Reduce::Sum,
            TL_PRODUCT => Reduce::Product,
            TL_MIN => Reduce::Min,
            TL_MAX => Reduce::Max,
            TL_MEAN => Reduce::Mean,
            TL_BAND => Reduce::BitAnd,
            TL_BOR => Reduce::BitOr,
            TL_BXOR => Reduce::BitXor,
            _ => bail!(InvalidArgument, "op is {op}, which is no reduction, such as TL_SUM"),
        });
        Ok(self)
    }

    /// Whether this member of a scatter only receives.
    fn has_no_input(&self) -> bool {
        let Operation { kind, root, .. } = self.operation;
        matches!(kind, Kind::Scatter | Kind::ScatterV) && self.index != root
    }

    pub fn dealing(&mut self, counts: *const i64) -> Result<&mut Self> {
        if !self.has_no_input() {
            // SAFETY: C's contract.
            self.counts = Some(naturals("counts", unsafe { list("counts", counts, self.size) }?)?);
        }
        Ok(self)
    }

    #[inline(always)]
    pub fn between(&mut self, input: Option<&tl_array>, output: Option<&tl_array>) -> Result<()> {
        let kind = self.operation.kind;
        let has_result = self.operation.has_result(self.index);
        let is_in_place = has_result
            && matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Scan | Kind::ExclusiveScan)
            && input.zip(output).is_some_and(|(input, output)| is_same(input, output));
        if !is_in_place && !self.has_no_input() {
            elements_in(&mut self.input, "input", input)?;
        }
        if has_result {
            elements_in(&mut self.output, "output", output)?;
        }
        if kind == Kind::AllGather {
            self.stack_output()?;
        }
        Ok(())
    }

    /// Gives a contiguous output with the right number of elements the shape that an all-gather has.
    fn stack_output(&mut self) -> Result<()> {
        let Some((input, output)) = self.input.as_ref().zip(self.output.as_ref()) else {
            return Ok(());
        };
        let fits = input.byte_len().checked_mul(self.size) == Some(output.byte_len());
        if let Some(bytes) = output.as_ptr().filter(|_| fits && input.dtype() == output.dtype()) {
            let dims = [&[self.size], &input.shape()[..]].concat();
            let stacked = tl_array::contiguous(bytes.cast().as_ptr(), input.dtype(), &dims);
            self.output = Some(elements("output", Some(&stacked))?);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn broadcasting(&mut self, array: Option<&tl_array>) -> Result<()> {
        let is_root = self.index == self.operation.root;
        let place = if is_root { &mut self.input } else { &mut self.output };
        elements_in(place, "array", array).map(drop)
    }

    pub fn gathering(&mut self, input: Option<&tl_array>, received: *mut i64) -> Result<()> {
        self.input = Some(elements("input", input)?);
        let makes_tensor = self.operation.has_result(self.index);
        let received = NonNull::new(received).filter(|_| makes_tensor);
        self.outputs = Some(Box::new(Outputs { makes_tensor, received, located: None }));
        Ok(())
    }

    pub fn locating(&mut self, arrays: [Option<&tl_array>; 4]) -> Result<()> {
        let [input, locations, output, found_at] = arrays;
        let input = elements("input", input)?;
        let destination = |argument, array, dtype: DType| {
            let array = elements(argument, array)?;
            let shape = input.shape();
            let fits = array.dtype() == dtype && array.shape() == shape;
            ensure!(fits, InvalidArgument, "{argument} must be {dtype}{shape}, but is {array}");
            array.check_destination().map(|()| array)
        };
        let output = destination("output", output, input.dtype())?;
        let located = Some([output, destination("found_at", found_at, DType::I64)?]);
        self.outputs = Some(Box::new(Outputs { located, ..Outputs::default() }));
        self.locations = locations.map(|it| elements("locations", Some(it))).transpose()?;
        self.input = Some(input);
        Ok(())
    }

    #[inline(always)]
    fn arguments(&mut self) -> Result<Arguments<'_, '_>> {
        Ok(Arguments {
            operation: self.operation,
            input: self.input.as_ref().map(Into::into),
            output: self.output.as_mut().map(HostArray::as_mut).transpose()?.map(Into::into),
            counts: self.counts.as_deref(),
            locations: self.locations.as_ref().map(Into::into),
        })
    }
}

/// Makes the call that `describe` fills in. One that makes a tensor has a place for that.
#[inline(always)]
pub fn run(
    function: &str,
    group: *mut tl_group,
    tensor: Option<Option<&mut *mut tl_tensor>>,
    describe: impl FnOnce(&mut Call) -> Result<()>,
) -> tl_status {
    call(function, || {
        let place = tensor.map(|place| place_for("tensor", place)).transpose();
        let group = GROUPS.get("group", group)?;
        let place = or_poison(&group, place)?;
        let mut call = Call::new(&group);
        or_poison(&group, describe(&mut call))?;
        // The commonest small calls have no results to pass back.
        if let Call { input: None, output: Some(array), outputs: None, operation, .. } = &mut call
            && !operation.kind.has_counts()
        {
            return group.in_place(*operation, or_poison(&group, array.as_mut())?.into());
        }
        let results = group.perform(or_poison(&group, call.arguments())?)?;
        let Some(outputs) = &mut call.outputs else { return Ok(()) };
        let made = outputs.fill(results)?.map(export).transpose()?;
        place.into_iter().for_each(|place| *place = made.unwrap_or(ptr::null_mut()));
        Ok(())
    })
}

/// Starts the call that `describe` fills in.
pub fn start(
    function: &str,
    group: *mut tl_group,
    pending: Option<&mut *mut tl_pending>,
    describe: impl FnOnce(&mut Call) -> Result<()>,
) -> tl_status {
    call(function, || {
        let place = place_for("pending", pending);
        let group = GROUPS.get("group", group)?;
        let place = or_poison(&group, place)?;
        let mut call = Call::new(&group);
        or_poison(&group, describe(&mut call).and_then(|()| call.arguments().map(drop)))?;
        let outputs = call.outputs.take().unwrap_or_default();
        let started =
            group.start_call(|turn| async move { turn.perform(call.arguments()?).await })?;
        pending::start(
            Transfer::Collective(started.into_request(), outputs),
            group.wait_options(),
            place,
        )
    })
}
