//! Parsers for the values of settings: numbers, sizes, durations and keywords.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use super::names::RDMA_PORT;
use crate::show::show_bytes;
use crate::{Result, bail, ensure, error};

pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(100)..=YEAR;

/// Parses a number of bytes, such as `8`, `4KiB` or `1.5 GB`.
pub fn parse_bytes(text: &str) -> Result<usize> {
    let size = text.parse::<bytesize::ByteSize>().ok();
    size.and_then(|size| usize::try_from(size.0).ok())
        .ok_or_else(|| error!(InvalidArgument, "expected a size such as 4096, 64KiB or 2GiB"))
}

pub fn parse_level(text: &str) -> Result<LevelFilter> {
    match &*text.to_ascii_lowercase() {
        "off" => Ok(LevelFilter::OFF),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        _ => bail!(InvalidArgument, "expected off, info or debug"),
    }
}

/// Parses a time with its unit, such as `500ms`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| error!(InvalidArgument, "expected a time with its unit, such as 500ms or 5s"))
}

pub fn parse_number(text: &str) -> Result<usize> {
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    usize::from_str_radix(hex.unwrap_or(text), if hex.is_some() { 16 } else { 10 })
        .map_err(|_| error!(InvalidArgument, "expected a whole number"))
}

/// Parses a path MTU.
pub fn parse_mtu(text: &str) -> Result<usize> {
    let mtu = parse_bytes(text).ok().filter(|it| it.is_power_of_two() && (256..=4096).contains(it));
    mtu.ok_or_else(|| error!(InvalidArgument, "expected 256, 512, 1024, 2048 or 4096"))
}

/// The choice between a direct path for GPU tensors and staging them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPolicy {
    /// A NIC reads a GPU's memory only if they share a PCIe switch.
    Auto,
    /// It does so at any distance.
    Direct,
    /// They are always staged.
    Staged,
}

pub fn parse_gpu_path(text: &str) -> Result<GpuPolicy> {
    match &*text.to_ascii_lowercase() {
        "auto" => Ok(GpuPolicy::Auto),
        "direct" => Ok(GpuPolicy::Direct),
        "staged" => Ok(GpuPolicy::Staged),
        _ => bail!(InvalidArgument, "expected auto, direct or staged"),
    }
}

pub fn parse_subnets(text: &str) -> Result<Vec<IpNet>> {
    let subnets = text.split(',').map(|subnet| subnet.trim().parse());
    subnets.collect::<Result<_, _>>().map_err(|_| {
        error!(
            InvalidArgument,
            "expected subnets with commas between, such as 10.1.0.0/16,fd00::/64"
        )
    })
}

pub fn parse_devices(text: &str) -> Result<Vec<String>> {
    let is_plain = !text.contains(':');
    ensure!(is_plain, InvalidArgument, "give only names here, and the port in {RDMA_PORT}");
    Ok(text.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect())
}

pub fn within<T: Ord + Debug>(
    parse: fn(&str) -> Result<T>,
    range: RangeInclusive<T>,
) -> impl FnOnce(&str) -> Result<T> {
    move |text| bounded(parse(text)?, range, |it| format!("{it:?}"))
}

pub fn bytes_within(range: RangeInclusive<usize>) -> impl FnOnce(&str) -> Result<usize> {
    move |text| bounded(parse_bytes(text)?, range, show_bytes)
}

fn bounded<T: Ord>(value: T, range: RangeInclusive<T>, show: fn(T) -> String) -> Result<T> {
    let (min, max) = range.into_inner();
    ensure!(value >= min, InvalidArgument, "the least allowed is {}", show(min));
    ensure!(value <= max, InvalidArgument, "the most allowed is {}", show(max));
    Ok(value)
}
