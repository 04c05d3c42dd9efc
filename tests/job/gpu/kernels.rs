//! Each kernel, against the results that were recorded from TensorFlow, and under the real compiler.

#[path = "../../support/cases.rs"]
mod cases;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::thread;

use tensorlane::{DType, Reduce};
use tensorlane_base::{Settings, Wait};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{self, GraphDef, NodeDef};
use tensorlane_gpu::Nvrtc;
use tensorlane_graph::ops::gpu::{KERNELS, resides};
use tensorlane_graph::{Graph, Signature};
use tensorlane_kernels::gpu::{GpuKernel, Update};
use tensorlane_master::Master;
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_worker::Files;

use self::cases::{tensors, typed};
use super::*;

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

macro_rules! recorded {
    ($($family:literal),+) => {
        [$(&include_bytes!(concat!("../../../dataflow/kernels/tests/cases/", $family, ".pb"))[..]),+]
    };
}

/// The cases of floats for the ops that a GPU has, each with its inputs.
fn cases() -> Vec<(NodeDef, Vec<Tensor>)> {
    let files = recorded!("array", "elementwise", "folds", "images", "math", "nn", "shapes");
    let nodes = files.into_iter().flat_map(|file| proto::decode_graph(file).unwrap().node);
    let is_float = |node: &NodeDef, attr| match node.attr.get(attr).and_then(|it| it.value.as_ref())
    {
        Some(&Value::Type(code)) => resides(Some(tensorlane_graph::TypeCode(code))),
        _ => false,
    };
    let is_ours = |node: &NodeDef| {
        let truncates =
            node.attr.get("Truncate").is_some_and(|it| it.value == Some(Value::B(true)));
        let is_cast = is_float(node, "SrcT") && is_float(node, "DstT") && !truncates;
        KERNELS.contains(&&*node.op) && (is_float(node, "T") || is_cast)
    };
    nodes.filter(is_ours).map(|mut node| (node.clone(), tensors(&mut node, "_inputs"))).collect()
}

/// The node on a GPU, after a source of `op` for each input.
fn graph_of<'a>(node: &NodeDef, sources: impl Iterator<Item = (&'a str, DType)>) -> GraphDef {
    cases::graph_of(&NodeDef { device: "/gpu:0".into(), ..node.clone() }, sources)
}

/// Whether two tensors agree to within what their dtype allows.
pub fn agree(got: &Tensor, want: &Tensor) -> bool {
    cases::agree(got, want, false)
}

#[test]
fn results_and_refusals_match_tensorflow() {
    let main = || {
        let endpoint = Endpoint::join(Settings::from_env()?.0, Wait::FOREVER)?;
        let master = Master::new(endpoint, &Default::default(), Files::Nowhere)?;
        let mut failures = Vec::new();
        let mut working = BTreeSet::new();
        for (mut node, inputs) in cases() {
            let run = || {
                let graph = graph_of(&node, inputs.iter().map(|it| ("Placeholder", it.dtype())));
                let feeds = (0..inputs.len()).map(|at| format!("input{at}")).collect();
                let signature = Signature { feeds, fetches: vec!["case".into()], targets: vec![] };
                let session = master.session(graph, Default::default())?;
                let prepared = session.prepare(&signature, &[], Wait::FOREVER)?;
                session.run(&prepared, inputs.clone(), None, Wait::FOREVER).map(|it| it.fetches)
            };
            match (run(), &tensors(&mut node, "_outputs")[..]) {
                (Ok(got), [want]) if agree(&got[0], want) => _ = working.insert(node.op),
                (Err(error), []) if error.kind() == ErrorKind::InvalidArgument => {}
                (got, want) => {
                    failures.push(format!("{} of {inputs:?} is {got:?}, not {want:?}", node.op))
                }
            }
        }
        assert!(failures.is_empty(), "{} cases differ:\n{}", failures.len(), failures.join("\n"));
        assert_eq!(Vec::from_iter(working), KERNELS);
        Ok(())
    };
    with_gpus(1).define(main).spawn_all().finish();
}

fn every_program() -> Result<Vec<tensorlane_gpu::Program>> {
    let mut all = HashSet::new();
    let cases = cases();
    let last =
        |def| Graph::from_def(def).map(|graph| graph.nodes()[graph.nodes().len() - 1].clone());
    for (dtype, other) in FLOATS.into_iter().flat_map(|dtype| FLOATS.map(|other| (dtype, other))) {
        for op in KERNELS {
            let (mut node, inputs) = cases.iter().find(|it| it.0.op == *op).unwrap().clone();
            node.attr.extend(
                [("T", dtype), ("SrcT", dtype), ("DstT", other)]
                    .map(|it| (it.0.into(), typed(it.1))),
            );
            let retyped =
                |it: &Tensor| if FLOATS.contains(&it.dtype()) { dtype } else { it.dtype() };
            let graph = graph_of(&node, inputs.iter().map(|it| ("Placeholder", retyped(it))));
            all.extend(GpuKernel::of(&last(graph)?)?.programs);
        }
        for (op, count) in [("AssignAdd", 2), ("AssignSub", 2), ("ApplyGradientDescent", 3)] {
            let node = NodeDef {
                op: op.into(),
                attr: [("T".into(), typed(dtype))].into(),
                ..NodeDef::default()
            };
            let sources =
                ["VariableV2", "Placeholder", "Placeholder"][..count].iter().map(|&it| (it, dtype));
            all.insert(Update::of(&last(graph_of(&node, sources))?)?.program);
        }
    }
    for dtype in (0..32).filter_map(DType::from_code) {
        use Reduce::*;
        for reduce in [Sum, Product, Min, Max, Mean, BitAnd, BitOr, BitXor] {
            let combine = tensorlane_collective::gpu_combine(dtype, reduce).ok().flatten();
            all.extend(combine.map(tensorlane_gpu::Combine::program));
        }
    }
    all.extend(tensorlane_gpu::Strided::programs());
    Ok(Vec::from_iter(all))
}

#[test]
fn every_kernel_compiles_under_nvrtc() {
    let version = std::env::var("NVRTC_VERSION").unwrap_or("12".into());
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("target/nvrtc-{version}"));
    if !cuda::is_real() && !installed.exists() {
        return skip("NVRTC is not installed; `make test` installs it");
    }
    let main = || {
        let programs = every_program()?;
        let nvrtc = Nvrtc::get()?;
        assert!(programs.len() > 150);
        // A GPU that is newer than the compiler gets PTX.
        assert!(nvrtc.compile(&programs[0].source()?, 990)?.starts_with(b"//"));
        fails(nvrtc.compile("nonsense", 90), ErrorKind::Internal, "kernel.cu(1)");
        let compile = |some: &[tensorlane_gpu::Program]| {
            for program in some {
                let image = nvrtc.compile(&program.source().unwrap(), 90);
                assert!(
                    image.as_ref().is_ok_and(|it| it.starts_with(b"\x7fELF")),
                    "{program:?}: {image:?}"
                );
            }
        };
        thread::scope(|scope| {
            programs
                .chunks(programs.len().div_ceil(2))
                .for_each(|it| _ = scope.spawn(move || compile(it)))
        });
        Ok(())
    };
    let path =
        format!("{}:{}", installed.display(), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    Job::of(1).with("LD_LIBRARY_PATH", path).define(main).spawn_all().finish();
}
