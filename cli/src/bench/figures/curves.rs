//! Each benchmark's figure of merit over the sizes, with its tail.

use std::error::Error;

use plotters::coord::Shift;
use plotters::prelude::*;
use tensorlane_base::{Result, error, list_first};

use super::figure::{Figure, WIDTH, label};
use crate::bench::results::{Row, Run, table};
use crate::bench::sizes;

const CHART_HEIGHT: u32 = 380;
const LEGEND_LINE: u32 = 20;
/// Colours that most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 10] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
    RGBColor(136, 34, 85),
    RGBColor(153, 153, 51),
    RGBColor(51, 34, 136),
];

struct Series<'a> {
    run: usize,
    rows: Vec<&'a Row>,
}

/// Rows are on one chart if these are equal.
fn chart_of(row: &Row) -> (&str, bool, bool) {
    (&row.bench, row.is_bandwidth(), row.overlap.is_some())
}

/// A figure for each benchmark, with that benchmark's name. The runs are drawn over each other.
pub fn curves(runs: &[&Run]) -> Result<Vec<(String, Figure)>> {
    let mut charts = Vec::<Vec<Series<'_>>>::new();
    for (run, records) in runs.iter().map(|it| &it.records).enumerate() {
        for row in records.iter().filter_map(|it| it.timing()) {
            let place = charts.iter().position(|it| chart_of(it[0].rows[0]) == chart_of(row));
            let Some(chart) = place.map(|it| &mut charts[it]) else {
                charts.push(vec![Series { run, rows: vec![row] }]);
                continue;
            };
            match chart
                .last_mut()
                .filter(|it| it.run == run && table::belong_together(it.rows[0], row))
            {
                Some(series) => series.rows.push(row),
                None => chart.push(Series { run, rows: vec![row] }),
            }
        }
    }
    let figure = |mut chart: Vec<Series<'_>>| {
        chart.iter_mut().for_each(|series| series.rows.sort_by_key(|it| it.bytes));
        let height = CHART_HEIGHT + LEGEND_LINE * (chart.len() as u32 + 1) + 8;
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        draw(area, &chart, runs)
            .map_err(|cause| error!(Internal, "cannot draw the plot: {cause}"))?;
        Ok((chart[0].rows[0].bench.clone(), Figure { svg, height }))
    };
    charts.into_iter().map(figure).collect()
}

/// The x of a row, and the y of its minimum, median, p99 and p99.9.
fn point(row: &Row) -> (f64, [f64; 4]) {
    let summary = row.summary;
    let y = |micros: f64| {
        let micros = if micros > 0.0 { micros } else { summary.median_us };
        let value =
            if row.is_bandwidth() { row.gb_per_s * summary.median_us / micros } else { micros };
        if value.is_nan() { 1.0 } else { value.clamp(1e-7, 1e12) }
    };
    (
        row.bytes.clamp(1, 1 << 40) as f64,
        [summary.min_us, summary.median_us, summary.p99_us, summary.p999_us].map(y),
    )
}

fn draw(
    area: DrawingArea<SVGBackend<'_>, Shift>,
    chart: &[Series<'_>],
    runs: &[&Run],
) -> Result<(), Box<dyn Error>> {
    let first = chart[0].rows[0];
    // An empty tensor has no bandwidth.
    let points = |series: &Series<'_>| {
        Vec::from_iter(
            series.rows.iter().filter(|it| it.bytes > 0 || !it.is_bandwidth()).map(|it| point(it)),
        )
    };
    let all = Vec::from_iter(chart.iter().flat_map(points));
    let range = |values: Vec<f64>| {
        let low = values.iter().copied().reduce(f64::min).unwrap_or(1.0);
        [low, values.into_iter().fold(low, f64::max)]
    };
    let [left, right] = range(all.iter().map(|it| it.0).collect());
    // Whole decades, so that the axis has at least two labels.
    let [low, high] = range(all.iter().flat_map(|it| it.1).collect()).map(f64::log10);
    let [low, high] = [low.floor(), high.floor() + 1.0].map(|it| 10f64.powf(it));
    area.fill(&WHITE)?;
    let (top, legend) = area.split_vertically(CHART_HEIGHT);
    let overlap = if first.overlap.is_some() { " while computing" } else { "" };
    let mut axes = ChartBuilder::on(&top)
        .caption(label(&format!("{}{overlap}", first.bench), 60), ("sans-serif", 22))
        .margin(12)
        .margin_right(28)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(
            (left / 1.5..right * 1.5).log_scale().base(2.0),
            (low / 1.05..high * 1.05).log_scale(),
        )?;
    axes.configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 15))
        .x_desc("size")
        .x_label_formatter(&|&bytes| sizes::label(bytes.round() as usize))
        .y_labels(9)
        .y_desc(if first.is_bandwidth() { "GB/s" } else { "µs" })
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    let text = TextStyle::from(("sans-serif", 15));
    for (index, (series, colour)) in (0..).zip(chart.iter().zip(COLOURS.iter().cycle())) {
        let points = points(series);
        let line = |which: usize| points.iter().map(move |&(x, y)| (x, y[which]));
        axes.draw_series([Polygon::new(
            Vec::from_iter(line(0).chain(line(2).rev())),
            colour.mix(0.18),
        )])?;
        let whisker =
            |&(x, y): &(f64, [f64; 4])| PathElement::new([(x, y[0]), (x, y[3])], colour.mix(0.7));
        axes.draw_series(points.iter().map(whisker))?;
        axes.draw_series(LineSeries::new(line(1), colour.filled().stroke_width(2)).point_size(3))?;

        let y = index * LEGEND_LINE as i32;
        legend.draw(&Rectangle::new([(24, y + 3), (44, y + 9)], colour.filled()))?;
        legend.draw_text(&label(&name(series, runs), 105), &text, (52, y))?;
    }
    let key =
        "A line is the median. Its band runs from the minimum to p99, and its whiskers to p99.9.";
    legend.draw_text(
        key,
        &text.color(&BLACK.mix(0.6)),
        (24, (chart.len() as u32 * LEGEND_LINE) as i32),
    )?;
    Ok(area.present()?)
}

fn name(series: &Series<'_>, runs: &[&Run]) -> String {
    let row = series.rows[0];
    let run = match &*runs[series.run].name {
        _ if runs.len() == 1 => String::new(),
        "" => "this run: ".into(),
        name => format!("{}: ", label(name, 32)),
    };
    let pair = match row.pairs[..] {
        [[one, other]] => format!(", ranks {one} and {other}"),
        _ => String::new(),
    };
    let by = if row.devices.is_empty() { "" } else { ", by " };
    format!("{run}{}{pair}{by}{}", row.title(), list_first(&row.devices, 2))
}
