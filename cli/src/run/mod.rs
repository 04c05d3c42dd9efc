//! `tensorlane run`: runs a frozen graph or a SavedModel.

mod args;
mod debug;
mod explain;
pub mod interrupt;
mod listing;
mod model;
mod report;

use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tensorlane_base::{Context, Result, Wait};
use tensorlane_formats::proto::{NodeDef, tensor_from_proto};
use tensorlane_formats::saved_model::{SavedModel, Setup};
use tensorlane_formats::{npy, safetensors};
use tensorlane_graph::{Graph, Signature};
use tensorlane_master::{Inspect, Jobs, Master, Policy, Session, SessionOptions};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::{DeviceName, Tensor};
use tensorlane_worker::Files;

pub use self::args::Args;
use self::args::Place;
use self::explain::Explanation;
use self::interrupt::Writes;
use self::model::Call;
use self::report::Report;
use crate::invocation::usage_error;
use crate::job::{self, Device};

pub fn main(args: &Args) -> Result<ExitCode> {
    let is_saved = SavedModel::folder(&args.model).is_some();
    if !is_saved && args.model.exists() && (args.signature.is_some() || !args.tag.is_empty()) {
        usage_error("--tag and --signature are for the folder of a SavedModel");
    }
    if !args.fetch.is_empty() || (is_saved && !args.feed.is_empty()) {
        // This must outlive the world, because closing that may wait for a thread that is writing.
        let mut writes = None;
        return args.job.run(|world, endpoint| {
            writes = Some(Writes::until(&[SIGHUP, SIGINT, SIGTERM])?);
            match world.rank() {
                0 => run_master(args, endpoint),
                _ => tensorlane_worker::serve(endpoint, Files::Anywhere),
            }
        });
    }
    if !args.feed.is_empty() || args.out.is_some() || args.explain || args.debug.is_used() {
        usage_error("flags for a step need --fetch, or else a SavedModel and --feed");
    }
    if job::Args::is_first()? {
        let SavedModel { graph, signatures, .. } = model::read(args)?;
        if signatures.is_empty() {
            listing::print(&Graph::from_def(graph).context(|| args.model.display())?, args.json)?;
        } else {
            listing::print_signatures(&signatures, args.json)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn set_up(session: &Session, Setup { target, feeds }: &Setup) -> Result<()> {
    let signature = Signature {
        feeds: feeds.iter().map(|(tensor, _)| tensor.clone()).collect(),
        fetches: Vec::new(),
        targets: vec![target.clone()],
    };
    let paths =
        feeds.iter().map(|(_, path)| Tensor::from_strings([], &[path.as_os_str().as_bytes()]));
    let prepared = session.prepare(&signature, &[], Wait::FOREVER)?;
    let paths = prepared.accept(paths.collect::<Result<_>>()?)?;
    session.run(&prepared, paths, None, Wait::FOREVER).map(drop)
}

/// A name that does not parse is left for the session to refuse.
fn prefer_gpu(node: &mut NodeDef) {
    if let Ok(name @ DeviceName { kind: None, .. }) = node.device.parse() {
        node.device = name.gpu().to_string();
    }
}

fn run_master(args: &Args, endpoint: &Endpoint) -> Result<()> {
    for path in args.out.iter().chain(&args.debug.trace) {
        // Check the output folder now, so that a typo does not fail the run after all its steps.
        let folder = std::path::absolute(path)?.with_file_name(".");
        folder.metadata().context(|| format!("cannot write {}", path.display()))?;
    }
    let master = Master::new(endpoint.clone(), &Jobs::default(), Files::Anywhere)?;
    let mut model = model::read(args)?;
    let is_gpu = args.device == Device::Gpu;
    if is_gpu {
        endpoint.gpu()?;
        model.graph.node.iter_mut().for_each(prefer_gpu);
    }
    let call = Call::new(args, &model)?;
    let options = SessionOptions {
        policy: if args.place == Place::Auto { Policy::Spread } else { Policy::Follow },
        // A SavedModel may name the GPUs that it was trained on.
        soft_placement: is_gpu || SavedModel::folder(&args.model).is_some(),
        ..SessionOptions::default()
    };
    let session = master.session(model.graph, options).context(|| args.model.display())?;
    let given = args.feed.iter().map(|(_, file)| npy::read(file, endpoint));
    let defaults = call.defaults.iter().map(|(_, value)| tensor_from_proto(value, endpoint));
    let feeds = given.chain(defaults).collect::<Result<Vec<_>>>()?;
    let shapes: Vec<_> = feeds.iter().map(|feed| feed.shape().to_vec()).collect();
    // The first plan to use a variable decides where it lives, so this comes before the setup.
    let prepared = session.prepare(&call.step(), &shapes, Wait::FOREVER);
    let prepared = prepared.map_err(|error| call.explain(error))?;
    let feeds = prepared.accept(feeds)?;
    for setup in &model.setup {
        set_up(&session, setup).context(|| format!("loading {}", args.model.display()))?;
    }

    let inspect = args.debug.inspect(&master);
    let start = Instant::now();
    let run = |number: u64| {
        let trace = number == args.steps && args.debug.trace.is_some();
        let asked = Inspect { trace, global_step: Some(number as i64 - 1), ..inspect.clone() };
        // The first step is measured for the report.
        let is_plain = number > 1 && !trace && !asked.check_numerics && asked.watches.is_empty();
        session.run(&prepared, feeds.clone(), Some(&asked).filter(|_| !is_plain), Wait::FOREVER)
    };
    let mut step = run(1)?;
    let first_step = start.elapsed();
    let crossings = std::mem::take(&mut step.inspection.crossings);
    for number in 2..=args.steps {
        step.fetches.clear();
        step = run(number)?;
    }
    let later_steps = start.elapsed() - first_step;
    master.stop()?;
    if let Some((trace, path)) = step.inspection.trace.zip(args.debug.trace.as_ref()) {
        trace.save(path)?;
    }

    let fetches: Vec<_> =
        call.fetches.into_iter().map(|(name, _)| name).zip(step.fetches).collect();
    args.out.as_ref().map_or(Ok(()), |path| safetensors::write(path, &fetches))?;
    let explanation = args.explain.then(|| Explanation::new(prepared.assignments(), &crossings));
    let report =
        Report { explanation, fetches, crossings, steps: args.steps, first_step, later_steps };
    report.print(args.json)
}
