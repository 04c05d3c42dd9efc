//! Fault injection for `soft-roce`.

use serde::{Deserialize, Serialize};

use super::values::parse_number;
use crate::{Context, Result, bail, error};

/// The probability of each fault for each packet, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    /// The packet is not sent.
    pub drop: f64,
    /// The packet is sent twice.
    pub duplicate: f64,
    /// The packet is overtaken by the next few.
    pub reorder: f64,
    /// The packet is held for up to 10 ms.
    pub delay: f64,
    /// One bit of the packet is flipped.
    pub corrupt: f64,
    /// Seeds the random choice of packets.
    pub seed: u64,
}

impl Faults {
    /// Parses a list such as `drop=2%,corrupt=0.1%,seed=7`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut faults = Self::default();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            let name = name.trim().to_ascii_lowercase();
            let value = value.trim();
            let chance = match name.as_str() {
                "drop" => &mut faults.drop,
                "duplicate" => &mut faults.duplicate,
                "reorder" => &mut faults.reorder,
                "delay" => &mut faults.delay,
                "corrupt" => &mut faults.corrupt,
                "seed" => {
                    faults.seed = parse_number(value).context(|| "seed")? as u64;
                    continue;
                }
                _ => bail!(
                    InvalidArgument,
                    "expected drop, duplicate, reorder, delay, corrupt or seed, as in drop=2%,seed=7"
                ),
            };
            let percent = value.strip_suffix('%').and_then(|it| it.trim().parse::<f64>().ok());
            let percent = percent.filter(|it| (0.0..=100.0).contains(it)).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "{name} takes a share of packets from 0% to 100%, with its % sign"
                )
            })?;
            *chance = percent / 100.0;
        }
        Ok(faults)
    }
}
