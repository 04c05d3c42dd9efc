//! What is reported of one direction of one link.

use serde::{Deserialize, Serialize};
use tensorlane_base::Rank;

use crate::stats::Summary;

/// The value of `bench` in these rows.
pub const NAME: &str = "links";

/// The bytes go from the owner to the reader.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LinkRow {
    pub bench: String,
    pub reader: Rank,
    pub owner: Rank,
    pub slow: bool,
    /// `None` if the pair used its own choice of transport, and not one RDMA port at each end.
    pub rail: Option<usize>,
    pub transport: String,
    pub reader_host: String,
    pub owner_host: String,
    pub reader_device: Option<String>,
    pub owner_device: Option<String>,
    pub reader_cpus: String,
    pub owner_cpus: String,
    /// Of a read of 8 bytes, which is a round trip.
    pub latency_us: f64,
    pub latency_min_us: f64,
    pub latency_p99_us: f64,
    /// The size of the reads that `read` sums up.
    pub bytes: usize,
    #[serde(flatten)]
    pub read: Summary,
    /// By the median read, unless a few stalls took most of the time.
    pub gb_per_s: f64,
    /// The lower of the two ports' rated speeds.
    pub rated_gb_per_s: Option<f64>,
    /// What links of its kind usually gave.
    pub typical_gb_per_s: f64,
    /// How often it was measured. The figures are of the best time.
    pub attempts: usize,
    /// Why it is slow, or why it is not blamed although it seems to be.
    pub why: Option<String>,
    /// What it has in common with other slow links.
    pub cause: Option<String>,
    /// Why it could not be measured. It then counts as slow.
    pub error: Option<String>,
    pub version: String,
}

/// One end of a link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct End<'a> {
    pub rank: Rank,
    pub host: &'a str,
    pub device: Option<&'a str>,
}

impl LinkRow {
    /// The owner, and then the reader.
    pub fn ends(&self) -> [End<'_>; 2] {
        [
            End { rank: self.owner, host: &self.owner_host, device: self.owner_device.as_deref() },
            End {
                rank: self.reader,
                host: &self.reader_host,
                device: self.reader_device.as_deref(),
            },
        ]
    }

    /// Why it is slow or has failed.
    pub fn complaint(&self) -> &str {
        self.error.as_ref().or(self.why.as_ref()).map_or("", |it| it)
    }
}

impl std::fmt::Display for End<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.device {
            Some(device) => write!(f, "{} (rank {}, {device})", self.host, self.rank),
            None => write!(f, "{} (rank {})", self.host, self.rank),
        }
    }
}

/// A speed in the unit of ports, such as `9.6 Mb/s`.
pub fn show_speed(gb_per_s: f64) -> String {
    match gb_per_s * 8.0 {
        gbit @ 1.0.. => format!("{gbit:.1} Gb/s"),
        gbit => format!("{:.1} Mb/s", gbit * 1e3),
    }
}
