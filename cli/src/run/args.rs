//! The flags of `tensorlane run`.

use std::path::PathBuf;

use tensorlane_base::{Result, error};

use super::debug;
use crate::job::Device;
use crate::{job, output};

#[derive(clap::Args)]
pub struct Args {
    /// A frozen GraphDef, binary or text, or the folder of a SavedModel
    pub model: PathBuf,
    /// The tags of the SavedModel's meta graph [default: serve]
    #[arg(long, value_name = "TAG,...", value_delimiter = ',')]
    pub tag: Vec<String>,
    /// The SavedModel's signature [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME")]
    pub signature: Option<String>,
    /// Give a tensor, or an input of the signature, its value from a NumPy file
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = parse_feed)]
    pub feed: Vec<(String, PathBuf)>,
    /// Compute a tensor, named NODE or NODE:SLOT, or an output of the signature. With none, a
    /// SavedModel that is fed gives all its outputs; otherwise the inputs and outputs are listed
    #[arg(long, value_name = "NAME")]
    pub fetch: Vec<String>,
    /// Store each fetch under its name as typed
    #[arg(long, value_name = "FILE.safetensors", value_parser = output::file_in("safetensors"))]
    pub out: Option<PathBuf>,
    /// How many times to run the step
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1_000_000_000_000))]
    pub steps: u64,
    /// Where nodes that name no device go
    #[arg(long, value_enum, default_value_t = Place::Follow)]
    pub place: Place,
    /// With gpu, nodes that name no kind of device go on their rank's GPU if it can run them
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    pub device: Device,
    /// Show where nodes went, and the bytes on each link
    #[arg(long)]
    pub explain: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub debug: debug::Args,
    #[command(flatten)]
    pub job: job::Args,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Place {
    /// Beside their inputs, or else their readers
    Follow,
    /// Spread over the workers, by estimated compute and transfer times
    Auto,
}

fn parse_feed(text: &str) -> Result<(String, PathBuf)> {
    let parts = text.split_once('=').filter(|(name, file)| !name.is_empty() && !file.is_empty());
    let (name, file) = parts.ok_or_else(|| error!(InvalidArgument, "expected NAME=FILE.npy"))?;
    Ok((name.into(), file.into()))
}
