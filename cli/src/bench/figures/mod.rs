//! Results as SVG.

mod curves;
mod figure;
mod heat_map;

use tensorlane_base::Result;

pub use self::curves::curves;
use self::figure::{Figure, WIDTH};
pub use self::heat_map::heat_maps;
use super::results::Run;

/// One file with the heat maps and the curves of all the runs, one under another.
pub fn plot(runs: &[&Run]) -> Result<String> {
    let mut figures = Vec::from_iter(runs.iter().flat_map(|run| heat_maps(run)));
    figures.extend(curves(runs)?.into_iter().map(|it| it.1));
    let mut body = String::new();
    let mut top = 0;
    for Figure { svg, height } in figures {
        body += &format!("<g transform=\"translate(0 {top})\">\n{svg}</g>\n");
        top += height;
    }
    let size = format!("width=\"{WIDTH}\" height=\"{top}\" viewBox=\"0 0 {WIDTH} {top}\"");
    Ok(format!("<svg xmlns=\"http://www.w3.org/2000/svg\" {size}>\n{body}</svg>\n"))
}
