//! The files that a run reads before it starts, and those that it writes.

use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tensorlane_base::{Context, Result, ensure};

use super::args::Args;
use super::figures;
use super::kinds::Bench;
use super::report::Report;
use super::results::{Baseline, Results, Run};
use crate::roster::Roster;

const ACCEPT_REPORT: &str = "tensorlane-report.html";

/// Only rank 0 has any.
#[derive(Default)]
pub struct Files {
    overlays: Vec<Run>,
    plot: Option<PathBuf>,
    pub report: Option<PathBuf>,
}

impl Files {
    /// Reads the earlier runs, and checks that the outputs can be written, so that no run is wasted.
    pub fn open(args: &Args, overlays: &[PathBuf]) -> Result<(Self, Option<Baseline>)> {
        let tolerance = args.tolerance()?;
        let baseline = args.baseline.as_deref().map(Run::read).transpose()?;
        let overlays = overlays.iter().map(|it| Run::read(it)).collect::<Result<_>>()?;
        let report =
            args.report.clone().or((args.bench == Bench::Accept).then(|| ACCEPT_REPORT.into()));
        for path in report.iter().chain(&args.plot) {
            check_writable(path).context(|| format!("cannot write {path:?}"))?;
        }
        let files = Self { overlays, plot: args.plot.clone(), report };
        Ok((files, baseline.map(|run| Baseline::new(run, tolerance))))
    }

    pub fn overlays(&self) -> &[Run] {
        &self.overlays
    }

    /// Replaces the plot and the report.
    pub fn write(
        &self,
        results: &Results,
        roster: Option<&Roster>,
        diagnosis: &[String],
        is_finished: bool,
    ) -> Result<()> {
        let baseline = results.baseline.as_ref().map(|it| &it.run);
        let runs = Vec::from_iter([&results.run].into_iter().chain(baseline).chain(&self.overlays));
        if let Some(path) = &self.report {
            replace(
                path,
                &Report { results, runs: &runs, roster, diagnosis, is_finished }.page()?,
            )?;
        }
        match &self.plot {
            Some(path) if is_finished && !results.run.records.is_empty() => {
                replace(path, &figures::plot(&runs)?)
            }
            _ => Ok(()),
        }
    }
}

fn check_writable(path: &Path) -> Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    ensure!(!path.is_dir(), InvalidArgument, "this is a folder; name a plain file");
    ensure!(folder.is_dir(), NotFound, "there is no folder {folder:?}; create it");
    Ok(rustix::fs::access(folder, Access::WRITE_OK).map_err(std::io::Error::from)?)
}

fn replace(path: &Path, text: &str) -> Result<()> {
    tensorlane_formats::replace_file(path, [text.as_bytes()])
        .context(|| format!("cannot write {}", path.display()))
}
