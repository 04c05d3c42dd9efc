//! A benchmark's results as a table, as JSON and as a plot.

use std::path::Path;

use clap::ValueEnum;
use plotters::prelude::*;
use serde::Serialize;
use tensorlane::GpuPath;
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Context, Result, Transport, error};

use super::case::{Bench, Case, Mode};
use crate::job::Device;
use crate::output;

#[derive(Serialize)]
pub struct Row {
    bench: Bench,
    transport: &'static str,
    device: Device,
    /// How the last tensor came from rank 1's GPU to rank 0's, if any did.
    gpu_path: Option<&'static str>,
    mode: Mode,
    touch: bool,
    huge_pages: bool,
    ranks: usize,
    bytes: usize,
    samples: usize,
    median_us: f64,
    p99_us: f64,
    gb_per_s: f64,
}

impl Row {
    pub fn new(
        bench: Bench,
        transport: Transport,
        device: Device,
        path: Option<GpuPath>,
        ranks: usize,
        case: Case,
        mut times: Vec<f64>,
    ) -> Self {
        times.sort_by(f64::total_cmp);
        let percentile = |share: usize| times[times.len() * share / 100];
        let transfers = match bench {
            Bench::Step => super::step::HOPS,
            Bench::Eager | Bench::Function => 2,
            _ => 1,
        };
        Self {
            bench,
            transport: transport.name(),
            device,
            gpu_path: path.map(GpuPath::name),
            mode: case.mode,
            touch: case.touch,
            huge_pages: case.huge_pages,
            ranks,
            bytes: case.bytes,
            samples: times.len(),
            median_us: percentile(50),
            p99_us: percentile(99),
            gb_per_s: case.bytes as f64 * transfers as f64 / percentile(50) / 1e3,
        }
    }

    fn title(&self) -> String {
        fn name(value: impl ValueEnum) -> String {
            value.to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
        }
        let touch = if self.touch { ", touching every byte" } else { "" };
        let bench = name(self.bench);
        let mode = name(self.mode);
        let gpus = if self.device == Device::Gpu { ", between GPUs" } else { "" };
        format!("{bench} on {}, mode {mode}{touch}{gpus}", self.transport)
    }
}

pub fn print(rows: &[Row], json: bool) -> Result<()> {
    if json {
        return output::print(serde_json::to_string_pretty(rows).map_err(std::io::Error::from)?);
    }
    let cells = |row: &Row| {
        let median = format!("{:.3}", row.median_us);
        let p99 = format!("{:.3}", row.p99_us);
        let speed = format!("{:.3}", row.gb_per_s);
        [show_bytes(row.bytes), median, p99, speed, row.gpu_path.unwrap_or_default().into()]
    };
    let path = if rows[0].device == Device::Gpu { "path" } else { "" };
    let headings = [">size", ">median µs", ">p99 µs", ">GB/s", path];
    let table = output::table(headings, rows.iter().map(cells));
    output::print(format_args!("{}\n{table}", rows[0].title()))
}

pub fn plot(rows: &[Row], path: &Path) -> Result<()> {
    let mut svg = String::new();
    draw(rows, &mut svg).map_err(|cause| error!(Internal, "cannot draw the plot: {cause}"))?;
    tensorlane_formats::replace_file(path, [svg.as_bytes()])
        .context(|| format!("cannot write {}", path.display()))
}

fn draw(rows: &[Row], svg: &mut String) -> Result<(), Box<dyn std::error::Error>> {
    let speed = rows[0].bench == Bench::Bandwidth;
    let value = |row: &Row| if speed { row.gb_per_s } else { row.median_us }.max(1e-6);
    let mut points: Vec<_> = rows.iter().map(|row| (row.bytes.max(1) as f64, value(row))).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    let range = |pick: fn(&(f64, f64)) -> f64| {
        let all = || points.iter().map(pick);
        (all().fold(f64::MAX, f64::min) / 2.0..all().fold(0.0, f64::max) * 2.0).log_scale()
    };
    let area = SVGBackend::with_string(svg, (720, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(rows[0].title(), ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(range(|it| it.0).base(2.0), range(|it| it.1))?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("tensor size")
        .x_label_formatter(&|&bytes| show_bytes(bytes as usize))
        .y_desc(if speed { "GB/s" } else { "median µs" })
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    chart.draw_series(LineSeries::new(points, BLUE.filled().stroke_width(2)).point_size(3))?;
    Ok(area.present()?)
}
