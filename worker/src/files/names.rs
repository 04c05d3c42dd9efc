//! The string ops that TensorFlow's `Saver` uses to build file names.

use regex_lite::RegexBuilder;
use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_kernels::Built;
use tensorlane_tensor::{Allocator, BufferMut, Tensor, raw};

use super::closure::{closure, one_string, split};

/// The size limit of a regular expression, as text and compiled. Matching time grows with the size.
const MAX_PATTERN: usize = 256 << 10;

fn per_byte<const NANOS: u64>(inputs: &[Tensor]) -> u64 {
    200 + NANOS * inputs.iter().map(|input| raw::buffer(input).len() as u64).sum::<u64>()
}

fn number(tensor: &Tensor, what: &str) -> Result<i32> {
    match tensor.as_slice()? {
        [number] => Ok(*number),
        _ => bail!(InvalidArgument, "{what} must be one number, but is {tensor:?}"),
    }
}

fn suffixed(name: &Tensor, suffix: &str, memory: &dyn Allocator) -> Result<Vec<Tensor>> {
    let name = [one_string(name, "basename")?, suffix.as_bytes()].concat();
    Ok(vec![raw::from_strings(memory, &[], &[name])?])
}

pub fn sharded_filename() -> Built {
    closure(per_byte::<1>, |inputs, memory| {
        let ([name, shard, shards], _) = split(inputs)?;
        let shard = number(shard, "shard")?;
        let shards = number(shards, "num_shards")?;
        suffixed(name, &format!("-{shard:05}-of-{shards:05}"), memory)
    })
}

pub fn sharded_filespec() -> Built {
    closure(per_byte::<1>, |inputs, memory| {
        let ([name, shards], _) = split(inputs)?;
        suffixed(name, &format!("-?????-of-{:05}", number(shards, "num_shards")?), memory)
    })
}

pub fn full_match(node: &Node) -> Built {
    let pattern: &str = node.attrs.get("pattern")?;
    let len = pattern.len();
    ensure!(
        len <= MAX_PATTERN,
        InvalidArgument,
        "the pattern has {len} bytes; the most is {MAX_PATTERN}"
    );
    let compile = |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_PATTERN).build();
    // Compile the bare pattern first, because unbalanced parentheses could pair with the wrapper's.
    let regex = compile(pattern)
        .and_then(|_| compile(&format!(r"\A(?:{pattern})\z")))
        .map_err(|why| error!(InvalidArgument, "the pattern '{pattern:.200}' is invalid: {why}"))?;
    closure(per_byte::<50>, move |inputs, memory| {
        let ([input], _) = split(inputs)?;
        let mut matches = raw::scratch::<bool>(memory, input.shape())?;
        for (matched, string) in matches.as_mut_slice().iter_mut().zip(input.strings()?) {
            *matched = str::from_utf8(string).is_ok_and(|text| regex.is_match(text));
        }
        Ok(vec![matches.freeze()])
    })
}

pub fn join(node: &Node) -> Built {
    let separator = node.attrs.get_or::<&[u8]>("separator", b"")?.to_vec();
    closure(per_byte::<2>, move |inputs, memory| Ok(vec![joined(inputs, &separator, memory)?]))
}

/// Joins the inputs elementwise, broadcasting scalars.
fn joined(inputs: &[Tensor], separator: &[u8], memory: &dyn Allocator) -> Result<Tensor> {
    let dims = inputs.iter().map(Tensor::shape).find(|dims| !dims.is_empty()).unwrap_or_default();
    let count: usize = dims.iter().product();
    let mut len = (separator.len() * inputs.len().saturating_sub(1)).saturating_mul(count);
    let mut columns = Vec::with_capacity(inputs.len());
    for input in inputs {
        let fits = input.shape().is_empty() || input.shape() == dims;
        ensure!(fits, InvalidArgument, "{input:?} is neither a scalar nor of the shape {dims:?}");
        let repeats = if input.shape().is_empty() { count } else { 1 };
        let bytes: usize = input.strings()?.map(<[u8]>::len).sum();
        len = len.saturating_add(bytes.saturating_mul(repeats));
        columns.push(input.strings()?.cycle());
    }
    // Broadcasting can make the output far larger than the inputs, so this buffer also counts
    // against the memory limit.
    let mut text = BufferMut::new(memory, len)?;
    let mut rest = &mut text[..];
    let mut strings = Vec::with_capacity(count);
    for _ in 0..count {
        let mut at = 0;
        for (index, column) in columns.iter_mut().enumerate() {
            let before = if index == 0 { &[] } else { separator };
            for part in [before, column.next().unwrap_or_default()] {
                rest[at..][..part.len()].copy_from_slice(part);
                at += part.len();
            }
        }
        strings.extend(rest.split_off_mut(..at));
    }
    raw::from_strings(memory, dims, &strings)
}
