//! Random ops. With a seed they produce the same sequence as TensorFlow's.

mod draw;
mod philox;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor, raw};

use self::draw::{Distribution, WORDS_PER_ELEMENT};
use self::philox::Philox;
use crate::args::{self, Ints, PerDim};
use crate::kernel::{Built, consuming, per_element, produce, single, sized};
use crate::layers::{convert, filled, layer};
use crate::movement::gather;

/// TensorFlow's numbers for algorithms.
const PHILOX: i32 = 1;
const ANY_ALGORITHM: i32 = 3;

/// A stateful op's generator. Each call reserves the next blocks.
struct Stream {
    start: Philox,
    used: AtomicU64,
}

impl Stream {
    fn of(node: &Node) -> Result<Self> {
        let seed = |name| node.attrs.get_or(name, 0i64).map(|seed| seed as u64);
        let mut seeds = [seed("seed")?, seed("seed2")?];
        if seeds == [0, 0] {
            getrandom::fill(bytemuck::bytes_of_mut(&mut seeds))
                .map_err(|cause| error!(Internal, "cannot get a random seed: {cause}"))?;
        }
        Ok(Self { start: Philox::seeded(seeds), used: 0.into() })
    }

    fn take(&self, blocks: u64) -> Philox {
        self.start.skip(self.used.fetch_add(blocks, Relaxed).into())
    }
}

/// Where an op finds its generator.
enum Source {
    Own(Stream),
    /// Derived from the seed input of a stateless op.
    Seeds,
    /// Given by the key, counter and algorithm inputs of a stateless V2 op.
    KeyAndCounter,
}

pub fn uniform(node: &Node) -> Built {
    kernel(node, Distribution::Uniform, 3)
}

pub fn normal(node: &Node) -> Built {
    kernel(node, Distribution::Normal, 12)
}

pub fn truncated_normal(node: &Node) -> Built {
    kernel(node, Distribution::Truncated, 18)
}

pub fn uniform_int(node: &Node) -> Built {
    kernel(node, Distribution::Bounded, 5)
}

pub fn full_int(node: &Node) -> Built {
    kernel(node, Distribution::Bits, 3)
}

fn kernel(node: &Node, distribution: Distribution, nanos: u64) -> Built {
    let dtype = node.output_dtype(0)?;
    let fill = distribution.filler(dtype)?;
    let source = match (node.op.starts_with("Stateless"), node.op.ends_with("V2")) {
        (false, _) => Source::Own(Stream::of(node)?),
        (true, false) => Source::Seeds,
        (true, true) => Source::KeyAndCounter,
    };
    let cost = move |x: &[Tensor]| {
        shape(&x[0]).map_or(0, |shape| (shape.elements() as u64).saturating_mul(nanos))
    };
    single(cost, move |x, memory| {
        let shape = shape(&x[0])?;
        let generator = match &source {
            // As in TensorFlow, reserve a block for each word that might be needed.
            Source::Own(stream) => {
                stream.take((shape.elements() as u64).wrapping_mul(WORDS_PER_ELEMENT as u64))
            }
            Source::Seeds => from_seeds(&x[1])?,
            Source::KeyAndCounter => from_key(&x[1], &x[2], &x[3])?,
        };
        produce(memory, dtype, &shape, |out| {
            let bounded = distribution == Distribution::Bounded;
            fill(generator, if bounded { bounds(&x[x.len() - 2..])? } else { (0, 0) }, out);
            Ok(())
        })
    })
}

fn shape(dims: &Tensor) -> Result<Shape> {
    let listed = args::vector(dims, "the shape")?;
    let valid = dims.shape().len() == 1 && listed.iter().all(|&len| len >= 0);
    ensure!(valid, InvalidArgument, "the shape must be a list of lengths, but is {listed:?}");
    Shape::new(&listed.iter().map(|&len| len as usize).collect::<PerDim<_>>())
}

/// The least value and the range.
fn bounds(given: &[Tensor]) -> Result<(i64, u64)> {
    let scalars = given.iter().all(|bound| bound.shape().is_empty());
    ensure!(scalars, InvalidArgument, "minval and maxval must be scalars, but are {given:?}");
    let low = args::scalar(&given[0], "minval")?;
    let high = args::scalar(&given[1], "maxval")?;
    ensure!(low < high, InvalidArgument, "minval must be less than maxval, but {low} >= {high}");
    Ok((low, high.abs_diff(low)))
}

fn from_seeds(seeds: &Tensor) -> Result<Philox> {
    ensure!(seeds.shape() == [2], InvalidArgument, "the seed must be 2 numbers, but is {seeds:?}");
    let seeds = Ints::of(seeds, "the seed")?;
    Ok(Philox::scrambled([0, 1].map(|at| seeds.get(at) as u64)))
}

fn check_algorithm(algorithm: &Tensor) -> Result<()> {
    let known =
        algorithm.shape().is_empty() && matches!(algorithm.as_slice()?, [PHILOX | ANY_ALGORITHM]);
    ensure!(known, InvalidArgument, "the algorithm must be Philox ({PHILOX}) or left to choose");
    Ok(())
}

fn from_key(key: &Tensor, counter: &Tensor, algorithm: &Tensor) -> Result<Philox> {
    check_algorithm(algorithm)?;
    match (key.shape(), key.as_slice::<u64>()?, counter.shape(), counter.as_slice::<u64>()?) {
        ([_], &[key], [_], &[low, high, ..]) => {
            Ok(Philox { key, counter: u128::from(high) << 64 | u128::from(low) })
        }
        _ => bail!(InvalidArgument, "expected a key of 1 and a counter of 2: {key:?}, {counter:?}"),
    }
}

/// Also returns the algorithm, for the op that has a third output.
pub fn key_and_counter(node: &Node) -> Built {
    layer(node, per_element(0), |x, _| {
        let Philox { key, counter } = from_seeds(&x[0])?;
        let counter = Tensor::from_slice([2], &[counter as u64, (counter >> 64) as u64])?;
        Ok([Tensor::from_slice([1], &[key])?, counter, Tensor::scalar(PHILOX)])
    })
}

pub fn algorithm(_: &Node) -> Built {
    single(per_element(0), |_, _| Ok(Tensor::scalar(PHILOX)))
}

pub fn shuffle(node: &Node) -> Built {
    let stream = Stream::of(node)?;
    let gather = gather::gather(node)?;
    single(per_element(8), move |x, memory: &dyn Allocator| {
        let rows = match x[0].shape() {
            &[rows @ (2..), ..] if !x[0].is_empty() => rows,
            _ => return Ok(x[0].clone()),
        };
        let mut generator = stream.take((rows as u64 - 1).div_ceil(4));
        let order = filled(memory, &[rows], |order: &mut [i64]| {
            order.iter_mut().zip(0..).for_each(|(place, row)| *place = row);
            let words = std::iter::repeat_with(|| generator.block()).flatten();
            for (at, word) in (0..rows - 1).zip(words) {
                order.swap(at, at + word as usize % (rows - at));
            }
            Ok(())
        })?;
        let mut shuffled = Vec::new();
        gather.run(&mut [x[0].clone(), order, Tensor::scalar(0)], memory, &mut shuffled)?;
        Ok(shuffled.remove(0))
    })
}

/// Returns the counter and key that a variable holds, and advances its counter.
pub fn read_and_skip(_: &Node) -> Built {
    consuming(per_element(0), |x, memory| {
        check_algorithm(&x[1]).and(args::rank(&x[2], 0, "the number to skip"))?;
        let ([(3..)], Ok(state)) = (x[0].shape(), x[0].as_slice::<i64>()) else {
            bail!(InvalidArgument, "a generator's state must be 3 int64s, but is {:?}", x[0]);
        };
        let before = Tensor::from_slice([3], &state[..3])?;
        let mut after = state.to_vec();
        let counter: u128 = bytemuck::cast([state[0], state[1]]);
        let blocks = x[2].as_slice::<u64>()?[0].wrapping_mul(WORDS_PER_ELEMENT as u64);
        [after[0], after[1]] = bytemuck::cast(counter.wrapping_add(blocks.into()));
        x[0] = raw::from_slice(memory, &[after.len()], &after)?;
        Ok(before)
    })
}

/// Draws classes from each row of logits. One whose logit is not finite is never drawn.
pub fn multinomial(node: &Node) -> Built {
    let stream = Stream::of(node)?;
    let dtype = node.output_dtype(0)?;
    let dims = |x: &[Tensor]| {
        args::rank(&x[0], 2, "the logits").and(args::rank(&x[1], 0, "num_samples"))?;
        ensure!(x[0].shape()[1] > 0, InvalidArgument, "{:?} has no classes", x[0]);
        let samples = args::whole(args::scalar(&x[1], "num_samples")?, "num_samples")?;
        Ok(PerDim::from_slice(&[x[0].shape()[0], samples]))
    };
    sized(dims, move |x, dims, memory| {
        let words = 2 * dims[1].next_multiple_of(4);
        let blocks = (dims[0].wrapping_mul(words) as u64).wrapping_mul(WORDS_PER_ELEMENT as u64);
        let mut generator = x.get(2).map_or_else(|| Ok(stream.take(blocks)), from_seeds)?;
        let mut fractions = std::iter::repeat_with(|| generator.block())
            .flat_map(|block| [&block[..2], &block[2..]].map(draw::double_fraction));
        let logits = convert(&x[0], DType::F64, memory)?;
        let drawn = filled(memory, dims, |out: &mut [i64]| {
            let rows = logits.as_slice::<f64>()?.chunks_exact(x[0].shape()[1]);
            for (out, row) in out.chunks_exact_mut(dims[1]).zip(rows) {
                let most = row.iter().filter(|it| it.is_finite()).fold(f64::MIN, |a, &b| a.max(b));
                let mut total = 0.0;
                let sums = Vec::from_iter(row.iter().map(|logit| {
                    total += if logit.is_finite() { (logit - most).exp() } else { 0.0 };
                    total
                }));
                for (out, fraction) in out.iter_mut().zip(&mut fractions) {
                    *out = sums.partition_point(|&sum| sum <= fraction * total) as i64;
                }
            }
            Ok(())
        })?;
        convert(&drawn, dtype, memory)
    })
}
