//! The value of `--sizes`, and sizes as labels.

use tensorlane_base::settings::parse_bytes;
use tensorlane_base::{Context, Result, bail, ensure, error};

const MOST_BYTES: usize = 1 << 40;
const MOST_SIZES: usize = 10_000;
const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Parses sizes and ranges, such as `0`, `8:64M`, `8:64M:4` and `1K:8K:+512`. A tensor's elements are
/// `width` bytes each, and a single size must be a multiple of that. A range's are rounded up to `grain`.
pub fn parse(items: &[String], width: usize, grain: usize) -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for item in items {
        sizes.extend(parse_item(item, width, grain).context(|| format!("--sizes {item:?}"))?);
        ensure!(
            sizes.len() <= MOST_SIZES,
            InvalidArgument,
            "--sizes gives over {MOST_SIZES} sizes"
        );
    }
    Ok(sizes)
}

fn parse_item(item: &str, width: usize, grain: usize) -> Result<Vec<usize>> {
    let (first, last, step) = match Vec::from_iter(item.split(':').map(str::trim))[..] {
        [size] => {
            let size = parse_size(size)?;
            let is_whole = size.is_multiple_of(width);
            ensure!(
                is_whole,
                InvalidArgument,
                "the elements have {width} bytes, so sizes must be multiples of {width}"
            );
            return Ok(vec![size]);
        }
        [first, last] => (parse_size(first)?, parse_size(last)?, "2"),
        [first, last, step] => (parse_size(first)?, parse_size(last)?, step),
        _ => bail!(InvalidArgument, "expected a size, or a range such as 8:64M or 8:64M:4"),
    };
    ensure!(first <= last, InvalidArgument, "a range must start with its smallest size");
    let (factor, increment) = parse_step(step)?;
    let next = |&size: &usize| {
        let grown = ((size as f64 * factor) as usize).saturating_add(increment);
        Some(grown.max(size + 1)).filter(|&it| it <= last)
    };
    let all = std::iter::successors(Some(first), next).take(MOST_SIZES + 1);
    let mut sizes = Vec::from_iter(all.map(|size| size.next_multiple_of(grain)));
    ensure!(sizes.len() <= MOST_SIZES, InvalidArgument, "it gives over {MOST_SIZES} sizes");
    sizes.dedup();
    Ok(sizes)
}

/// A factor, and an increment.
fn parse_step(step: &str) -> Result<(f64, usize)> {
    let parsed = match step.strip_prefix('+') {
        Some(increment) => parse_size(increment).ok().filter(|&it| it > 0).map(|it| (1.0, it)),
        None => {
            let factor = step.trim_start_matches(['x', '*']).parse::<f64>().ok();
            factor.filter(|it| it.is_finite() && *it > 1.0).map(|it| (it, 0))
        }
    };
    parsed.ok_or_else(|| {
        error!(
            InvalidArgument,
            "a range's step is a factor above 1, such as 4, or a size to add, such as +1K"
        )
    })
}

/// A bare K, M, G or T is binary, as in OSU's benchmarks, nccl-tests and perftest.
fn parse_size(text: &str) -> Result<usize> {
    let is_bare = text.ends_with(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']);
    let size = parse_bytes(&format!("{text}{}", if is_bare { "iB" } else { "" }))?;
    let has_unit = text.contains(|it: char| it.is_alphabetic() && !it.eq_ignore_ascii_case(&'b'));
    ensure!(has_unit || !text.contains('.'), InvalidArgument, "a number of bytes must be whole");
    ensure!(size <= MOST_BYTES, InvalidArgument, "the largest size is {}", label(MOST_BYTES));
    Ok(size)
}

/// In the largest unit that shows it exactly, so that no two sizes look alike.
pub fn label(bytes: usize) -> String {
    let power =
        if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
    format!("{} {}", bytes >> (10 * power), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str, width: usize) -> Result<Vec<usize>> {
        parse(&Vec::from_iter(text.split(',').map(String::from)), width, width)
    }

    #[test]
    fn ranges_double_or_go_by_their_step() {
        for (text, expected) in [
            ("8:64", &[8, 16, 32, 64][..]),
            ("0:5", &[0, 1, 2, 4]),
            ("1K:1M:32,7", &[1 << 10, 1 << 15, 1 << 20, 7]),
            ("1:10:x1.5", &[1, 2, 3, 4, 6, 9]),
            ("1k:2k:+512", &[1024, 1536, 2048]),
            ("1G, 1.5 M,4kB,2MB,3KiB", &[1 << 30, 3 << 19, 4000, 2_000_000, 3072]),
        ] {
            assert_eq!(sizes(text, 1).unwrap(), expected, "{text}");
        }
        assert_eq!(sizes("1:16", 4).unwrap(), [4, 8, 16]);
        assert_eq!(parse(&["4:32".into(), "8".into()], 4, 28).unwrap(), [28, 56, 8]);
    }

    #[test]
    fn a_wrong_size_is_named() {
        let steps = ["1:8:1", "1:8:0", "1:8:+0", "1:8:nan", "1:8:", "1:1G:+1", "1:2:2:2"];
        let others =
            ["", "lots", "-8", "8:", ":8", "64:8", "1.5", "2T", "99999999999999999999", "6"];
        for text in steps.into_iter().chain(others) {
            let error = sizes(text, 4).unwrap_err().to_string();
            assert!(error.starts_with(&format!("--sizes {text:?}: ")), "{error}");
        }
    }

    #[test]
    fn labels_are_exact() {
        assert_eq!(
            [0, 1024, 1025, 3 << 19, 1 << 30].map(label),
            ["0 B", "1 KiB", "1025 B", "1536 KiB", "1 GiB"]
        );
    }
}
