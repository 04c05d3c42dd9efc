//! Each op against TensorFlow's results, which `scripts/tensorflow/record_ops.py` recorded.

mod calls;
#[path = "../../../tests/support/cases.rs"]
mod cases;

use std::collections::BTreeSet;
use std::path::Path;
use std::task::Waker;

use tensorlane_base::{Result, ensure};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{self, NodeDef};
use tensorlane_graph::{Graph, ops};
use tensorlane_kernels::{Kernel, instantiate};
use tensorlane_memory_registry::Arena;
use tensorlane_tensor::{Allocator, BufferMut, Complex, Element, Heap, Tensor, raw};

use self::cases::{floats, graph_of, tensors};

struct Case {
    node: NodeDef,
    inputs: Vec<Tensor>,
    /// Or the status code with which TensorFlow refuses the case.
    outputs: Result<Vec<Tensor>, i64>,
}

const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases");

fn cases() -> Vec<Case> {
    cases_in(std::env::var_os("OP_CASES").unwrap_or(RECORDED.into()).as_ref())
}

fn cases_in(folder: &Path) -> Vec<Case> {
    let case = |mut node: NodeDef| {
        let inputs = tensors(&mut node, "_inputs");
        let outputs = tensors(&mut node, "_outputs");
        let outputs = match node.attr.remove("_error").and_then(|attr| attr.value) {
            Some(Value::I(code)) => Err(code),
            _ => Ok(outputs),
        };
        Case { node, inputs, outputs }
    };
    let folder = std::fs::read_dir(folder);
    let files: BTreeSet<_> = folder.unwrap().map(|entry| entry.unwrap().path()).collect();
    let nodes = |file| proto::decode_graph(&std::fs::read(file).unwrap()).unwrap().node;
    files.into_iter().flat_map(nodes).map(case).collect()
}

impl Case {
    /// Goes through a graph, so that the op's signature is checked against real inputs too.
    fn kernel(&self) -> Result<Box<dyn Kernel>> {
        let sources = self.inputs.iter().map(|it| (ops::PLACEHOLDER, it.dtype()));
        let graph = Graph::from_def(graph_of(&self.node, sources))?;
        let node = &graph.nodes()[self.inputs.len()];
        if let Ok(outputs) = &self.outputs {
            let declared = (0..node.output_count()).map(|slot| node.output_dtype(slot).unwrap());
            assert!(declared.eq(outputs.iter().map(Tensor::dtype)), "the outputs of {node}");
        }
        instantiate(node, &Heap)
    }
}

/// Gives at most so many bytes at once, and dirty ones, as an arena does.
struct Dirty(usize);

impl Allocator for Dirty {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        ensure!(len <= self.0, ResourceExhausted, "no room for {len} bytes");
        Heap.allocate(len).map(|mut buffer| {
            buffer.fill(0xa5);
            buffer
        })
    }
}

fn run(kernel: &dyn Kernel, inputs: &[Tensor], memory: usize) -> Result<Vec<Tensor>> {
    let mut outputs = Vec::new();
    std::hint::black_box(kernel.cost(inputs));
    kernel.run(&mut inputs.to_vec(), &Dirty(memory), &mut outputs).map(|()| outputs)
}

fn agree(op: &str, got: &Tensor, want: &Tensor) -> bool {
    cases::agree(got, want, matches!(op, "Cast" | "Const"))
}

fn show(tensors: &[Tensor]) -> Vec<String> {
    let show = |tensor| match floats(tensor) {
        Some((parts, _)) => format!("{tensor:?} {parts:?}"),
        None => format!("{tensor:?} {:x?}", &**raw::buffer(tensor)),
    };
    tensors.iter().map(show).collect()
}

#[test]
fn results_and_refusals_match_tensorflow() {
    let mut failures = Vec::new();
    for case in cases() {
        let Case { node: NodeDef { op, attr, .. }, inputs, outputs } = &case;
        let got = case.kernel().and_then(|kernel| run(&*kernel, inputs, 1 << 20));
        let same = match (&got, outputs) {
            (Ok(got), Ok(want)) => {
                got.len() == want.len() && got.iter().zip(want).all(|(a, b)| agree(op, a, b))
            }
            (Err(got), Err(want)) => got.kind() as i64 == *want,
            _ => false,
        };
        if !same {
            let attrs = attr.iter().filter_map(|(name, attr)| Some((name, attr.value.as_ref()?)));
            let got = got.map(|it| show(&it));
            let want = outputs.as_deref().map(show);
            let attrs = Vec::from_iter(attrs);
            let inputs = show(inputs);
            failures.push(format!("{op} {attrs:?}\n  of {inputs:?}\n  is {got:?}\n  not {want:?}"));
        }
    }
    assert!(failures.is_empty(), "{} cases differ:\n{}", failures.len(), failures.join("\n"));
}

/// A kernel is reached only through a signature, so this shows that the two tables agree.
#[test]
fn every_pure_op_has_a_tested_kernel() {
    let cases = cases();
    let working = cases.iter().filter(|case| case.outputs.is_ok() && case.kernel().is_ok());
    let working: BTreeSet<_> = working.map(|case| case.node.op.as_str()).collect();
    assert_eq!(Vec::from_iter(ops::pure().filter(|op| !working.contains(op))), [""; 0]);
}

/// Variants of `tensor` that are empty, vast, of another rank, or full of extreme integers.
fn awkward(tensor: &Tensor) -> Vec<Tensor> {
    let mut variants = vec![Tensor::scalar(Complex::new(0f32, 0.0))];
    for dims in [&[0][..], &[0, 0], &[1 << 40, 0], &[0, 1 << 62], &[1 << 31, 0, 1 << 31]] {
        let shape = tensorlane_tensor::Shape::new(dims).unwrap();
        variants.push(raw::from_parts(tensor.dtype(), shape, Default::default()).unwrap());
    }
    variants.extend(tensor.clone().reshape([tensor.len()]));
    variants.extend(tensor.clone().reshape([&[1; 60], tensor.shape()].concat()));
    for value in [0, -1, 1, 2, i64::MIN, i64::MAX, i32::MIN.into(), i32::MAX.into()] {
        variants.extend(filled(tensor, value).into_iter().chain(filled(tensor, value as i32)));
    }
    variants
}

fn filled<T: Element>(like: &Tensor, value: T) -> Option<Tensor> {
    like.as_slice::<T>().ok()?;
    Tensor::from_slice(like.shape(), &vec![value; like.len()]).ok()
}

#[test]
fn no_input_panics_or_hangs() {
    let mut tried = 0;
    let mut accepted = 0;
    for case in cases() {
        let Ok(kernel) = case.kernel() else { continue };
        let count = case.inputs.len();
        assert!(count == 0 || run(&*kernel, &case.inputs[1..], 0).is_err());
        let variants: Vec<_> = case.inputs.iter().map(awkward).collect();
        for (i, j) in (0..count.min(4)).flat_map(|i| (i..count.min(4)).map(move |j| (i, j))) {
            for (a, b) in variants[i].iter().flat_map(|a| variants[j].iter().map(move |b| (a, b))) {
                let mut inputs = case.inputs.clone();
                inputs[i] = a.clone();
                inputs[j] = b.clone();
                accepted += usize::from(run(&*kernel, &inputs, 1 << 16).is_ok());
                tried += 1;
            }
        }
    }
    assert!(accepted * 20 > tried, "only {accepted} of {tried} got past the checks");
}

fn first_kernel(op: &str, inputs: &[Tensor]) -> Box<dyn Kernel> {
    let dtypes = |tensors: &[Tensor]| tensors.iter().map(Tensor::dtype).collect::<Vec<_>>();
    let fits = |case: &Case| case.node.op == op && dtypes(&case.inputs) == dtypes(inputs);
    // Another seed may pick other dtypes.
    cases_in(RECORDED.as_ref()).into_iter().find(fits).unwrap().kernel().unwrap()
}

#[test]
fn long_sums_do_not_drift() {
    let count = 1 << 24;
    let tenths = Tensor::from_slice([2 * count], &vec![0.1f32; 2 * count]).unwrap();
    for (dims, axis) in [([2, count], 1), ([count, 2], 0)] {
        let inputs = [tenths.clone().reshape(dims).unwrap(), Tensor::scalar(axis)];
        let sums = run(&*first_kernel("Sum", &inputs), &inputs, 0).unwrap();
        assert_eq!(sums[0].as_slice(), Ok(&[0.1 * count as f32; 2][..]));
    }
}

#[test]
fn scalars_and_reshapes_need_no_memory() {
    let large = Tensor::from_slice([4, 100], &[1f32; 400]).unwrap();
    for (op, inputs) in [
        ("Mul", vec![Tensor::scalar(2f32); 2]),
        ("Identity", vec![large.clone()]),
        ("Reshape", vec![large.clone(), Tensor::from_slice([1], &[-1i64]).unwrap()]),
        ("Split", vec![Tensor::scalar(0), large.clone()]),
    ] {
        assert!(run(&*first_kernel(op, &inputs), &inputs, 0).is_ok(), "{op}");
    }
    let inputs = [large];
    assert!(run(&*first_kernel("Neg", &inputs), &inputs, 0).is_err());
}

/// A copy in registered memory, however small.
fn registered(tensor: &Tensor, arena: &Arena) -> Tensor {
    let (dtype, shape, bytes) = raw::into_parts(tensor.clone());
    let mut copy = arena.allocate(bytes.len()).unwrap();
    copy.copy_from_slice(&bytes);
    raw::from_parts(dtype, shape, copy.freeze()).unwrap()
}

/// Checks that a kernel gives the same whether or not it may write over each input, and that it
/// leaves shared inputs unchanged. Returns the outputs.
fn run_every_way(op: &str, kernel: &dyn Kernel, inputs: &[Tensor], arena: &Arena) -> Vec<Tensor> {
    let want = run(kernel, inputs, 1 << 20).unwrap();
    for shared in 0..4 {
        let mut copies: Vec<_> = inputs.iter().map(|input| registered(input, arena)).collect();
        let kept = (0..inputs.len()).filter(|i| shared >> (i % 2) & 1 == 1);
        let kept = Vec::from_iter(kept.map(|i| (i, copies[i].clone())));
        let mut got = Vec::new();
        kernel.run(&mut copies, arena, &mut got).unwrap();
        assert!(got == want, "{op} of {inputs:?} is {:?}, not {:?}", show(&got), show(&want));
        assert!(kept.iter().all(|(i, copy)| *copy == inputs[*i]), "{op} changed a shared input");
    }
    want
}

#[test]
fn working_in_place_changes_no_result_and_no_shared_input() {
    let arena = Arena::new(None, None, Waker::noop().clone());
    let pure = BTreeSet::from_iter(ops::pure());
    for case in cases().iter().filter(|case| case.outputs.is_ok() && pure.contains(&*case.node.op))
    {
        run_every_way(&case.node.op, &*case.kernel().unwrap(), &case.inputs, &arena);
    }
}

fn counting(dims: &[usize]) -> Tensor {
    Tensor::from_slice(dims, &Vec::from_iter((0..dims.iter().product()).map(|i| i as f32))).unwrap()
}

#[test]
fn broadcasts_of_many_blocks_are_right_in_place_and_not() {
    let arena = Arena::new(None, None, Waker::noop().clone());
    let kernel = first_kernel("Sub", &[counting(&[]), counting(&[])]);
    for whole in [[2, 300, 3], [3, 2, 700], [2, 5, 256]] {
        let parts =
            (0..8).map(|kept| [0, 1, 2].map(|i| if kept >> i & 1 == 1 { whole[i] } else { 1 }));
        for (a, b) in parts.clone().flat_map(|a| parts.clone().map(move |b| (a, b))) {
            let got = &run_every_way("Sub", &*kernel, &[counting(&a), counting(&b)], &arena)[0];
            let dims = got.shape();
            for (at, &value) in got.as_slice::<f32>().unwrap().iter().enumerate() {
                let place = [at / dims[2] / dims[1], at / dims[2] % dims[1], at % dims[2]];
                let read =
                    |own: [usize; 3]| (0..3).fold(0, |at, i| at * own[i] + place[i] % own[i]);
                assert_eq!(value, read(a) as f32 - read(b) as f32, "{a:?} - {b:?} at {place:?}");
            }
        }
    }
}

#[test]
fn elementwise_ops_on_spare_inputs_need_no_memory() {
    let arena = Arena::new(None, None, Waker::noop().clone());
    let large = counting(&[500, 3]);
    for (op, inputs) in [
        ("Tanh", vec![large.clone()]),
        ("Sin", vec![large.clone()]),
        ("Mul", vec![counting(&[]), large.clone()]),
        ("BiasAdd", vec![large.clone(), counting(&[3])]),
        ("AddN", vec![large.clone(); 3]),
        ("ClipByValue", vec![large.clone(), counting(&[]), large.clone()]),
    ] {
        let kernel = first_kernel(op, &inputs);
        run_every_way(op, &*kernel, &inputs, &arena);
        let mut spare = Vec::from_iter(inputs.iter().map(|input| registered(input, &arena)));
        assert!(kernel.run(&mut spare, &Dirty(0), &mut Vec::new()).is_ok(), "{op}");
        // Memory that is not registered would have to be copied when it is sent.
        let copy =
            |input: &Tensor| Tensor::from_slice::<f32>(input.shape(), input.as_slice().unwrap());
        let mut foreign = Vec::from_iter(inputs.iter().map(|input| copy(input).unwrap()));
        assert!(kernel.run(&mut foreign, &Dirty(0), &mut Vec::new()).is_err(), "{op}");
    }
}

#[test]
fn costs_count_outputs_that_are_larger_than_the_inputs() {
    let ints = |dims: &[usize], values: &[i32]| Tensor::from_slice(dims, values).unwrap();
    let many = 1 << 24;
    let byte = Tensor::scalar(0u8);
    let vector = byte.clone().reshape([1]).unwrap();
    for (op, inputs) in [
        ("Fill", vec![ints(&[1], &[many]), counting(&[])]),
        ("Tile", vec![vector.clone(), ints(&[1], &[many])]),
        ("BroadcastTo", vec![vector.clone(), ints(&[1], &[many])]),
        ("Pad", vec![vector, ints(&[1, 2], &[0, many])]),
        ("OneHot", vec![ints(&[], &[0]), ints(&[], &[many]), counting(&[]), counting(&[])]),
        ("Sum", vec![counting(&[many as usize, 0]), ints(&[], &[1])]),
    ] {
        assert!(first_kernel(op, &inputs).cost(&inputs) >= many as u64, "{op}");
    }
}

#[test]
fn a_failed_assertion_shows_its_data() {
    let words = Tensor::from_strings([], &["x must be small"]).unwrap();
    let inputs = [Tensor::scalar(false), words, counting(&[5])];
    let error = run(&*first_kernel("Assert", &inputs), &inputs, 0).unwrap_err();
    assert_eq!(error.to_string(), "assertion failed: [x must be small] [0 1 2...]");
}
