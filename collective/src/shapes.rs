//! What a call's arguments must be, and the shape of its result.

use smallvec::SmallVec;
use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_tensor::{DType, Shape};

use crate::algorithms::{Blocks, Pattern};
use crate::call::{Kind, Operation};

/// What goes where in a call of this kind. One that only opens is an all-reduce of nothing.
#[inline(always)]
pub fn pattern_of(kind: Kind) -> Pattern {
    match kind {
        Kind::Reduce => Pattern::Reduce,
        Kind::ReduceScatter | Kind::ReduceScatterV => Pattern::ReduceScatter,
        Kind::Scan => Pattern::Scan,
        Kind::ExclusiveScan => Pattern::ExclusiveScan,
        Kind::Broadcast => Pattern::Broadcast,
        Kind::AllGather | Kind::AllGatherV => Pattern::AllGather,
        Kind::Gather | Kind::GatherV => Pattern::Gather,
        Kind::Scatter | Kind::ScatterV => Pattern::Scatter,
        Kind::AllToAll | Kind::AllToAllV => Pattern::AllToAll,
        _ => Pattern::AllReduce,
    }
}

/// The size of a call's elements.
#[inline(always)]
pub fn width_of(dtype: DType) -> Result<usize> {
    dtype.size().ok_or_else(|| error!(InvalidArgument, "collectives do not take strings"))
}

/// The shape of what member `me` of `size` gets from an input of this dtype and shape, in a call whose
/// blocks are equal. It is empty on a member that gets nothing.
#[inline]
pub fn result_of(
    operation: Operation,
    (me, size): (usize, usize),
    dtype: DType,
    input: &Shape,
) -> Result<Shape> {
    let mut dims = SmallVec::<[usize; 8]>::from_slice(input);
    match (operation.kind, &mut dims[..]) {
        _ if !operation.has_result(me) => return Shape::new(&[0]),
        (Kind::AllGather | Kind::Gather, _) => dims.insert(0, size),
        (Kind::ReduceScatter, [len]) => *len = Blocks::Even(*len, size).of(me).len(),
        (Kind::ReduceScatter | Kind::Scatter, [rows, ..]) if rows.is_multiple_of(size) => {
            *rows /= size;
        }
        (Kind::AllToAll, [rows, ..]) if rows.is_multiple_of(size) => {}
        (Kind::ReduceScatter | Kind::Scatter | Kind::AllToAll, _) => bail!(
            InvalidArgument,
            "the first axis of {dtype}{input} cannot be cut in {size} equal parts"
        ),
        _ => return Ok(input.clone()),
    }
    Shape::new(&dims)
}

/// Fails unless a destination can take a result.
#[inline]
pub fn check_destination(
    kind: Kind,
    (dtype, shape): (DType, &Shape),
    (into_dtype, into_dims): (DType, &[usize]),
) -> Result<()> {
    // The root's blocks may be stacked or joined, and a scatter undoes either.
    let is_any_shape = matches!(kind, Kind::Gather | Kind::Scatter);
    let fits = match is_any_shape {
        true => into_dims.iter().product::<usize>() == shape.elements(),
        false => **shape == *into_dims,
    };
    ensure!(
        dtype == into_dtype && fits,
        InvalidArgument,
        "the result is {dtype}{shape}, but the destination is {into_dtype}{}",
        Shape::new(into_dims)?
    );
    Ok(())
}

/// Fails if the first axis is the bytes of one record, which no call may cut or join.
pub fn check_has_rows(dtype: DType, shape: &Shape) -> Result<()> {
    ensure!(
        dtype != DType::Record || shape.len() > 1,
        InvalidArgument,
        "a single record has no rows; give a vector of records"
    );
    Ok(())
}

/// The rows of a tensor, in a call where members differ in how many they have.
pub struct Rows {
    pub count: usize,
    row: Shape,
}

impl Rows {
    pub fn of(dims: &[usize]) -> Result<Self> {
        let [count, row @ ..] = dims else {
            bail!(InvalidArgument, "a scalar has no rows; give a vector of one element");
        };
        Ok(Self { count: *count, row: Shape::new(row)? })
    }

    /// The elements in a row.
    pub fn len(&self) -> usize {
        self.row.elements()
    }

    /// The shape of so many.
    pub fn shape(&self, count: usize) -> Result<Shape> {
        Shape::new(&[&[count], &self.row[..]].concat())
    }

    /// The sum of some counts, and in elements the start of each and the end of the last.
    pub fn offsets(&self, counts: &[usize]) -> Result<(usize, Vec<usize>)> {
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        let total = total.ok_or_else(|| error!(InvalidArgument, "its counts are too large"))?;
        self.shape(total)?;
        let mut offsets = vec![0];
        for count in counts {
            offsets.push(offsets[offsets.len() - 1] + count * self.len());
        }
        Ok((total, offsets))
    }

    /// Fails unless `counts` deal all these rows to `size` members.
    pub fn check_counts<'a>(
        &self,
        counts: Option<&'a [usize]>,
        size: usize,
    ) -> Result<&'a [usize]> {
        let counts = counts.ok_or_else(|| error!(InvalidArgument, "it needs counts"))?;
        let given = counts.len();
        ensure!(given == size, InvalidArgument, "it needs {size} counts, but has {given}");
        let (total, _) = self.offsets(counts)?;
        let rows = self.count;
        ensure!(
            total == rows,
            InvalidArgument,
            "its counts add up to {total}, not to its {rows} rows"
        );
        Ok(counts)
    }
}
