//! A row of either kind, and the files that hold them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorlane_base::{Context, Result, bail, ensure, error};

use super::row::Row;
use crate::links::{self, LinkRow};

/// The links of a thousand hosts take about this much.
const MOST_BYTES: u64 = 1 << 30;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Figures {
    Timing(Row),
    Link(LinkRow),
    Failure(Failure),
}

/// Stands for what could not be measured, so that a failed run's file does not read as a passed one's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    bench: String,
    pub error: String,
}

impl Failure {
    const NAME: &str = "failure";

    pub fn new(error: String) -> Self {
        Self { bench: Self::NAME.into(), error }
    }
}

/// How a row compares with the baseline's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Comparison {
    /// Its time over the baseline's.
    pub baseline_ratio: f64,
    /// The highest such ratio that is not a regression.
    pub allowed_ratio: f64,
    pub regressed: bool,
}

#[derive(Clone, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
}

impl Record {
    pub fn timing(&self) -> Option<&Row> {
        if let Figures::Timing(row) = &self.figures { Some(row) } else { None }
    }

    pub fn link(&self) -> Option<&LinkRow> {
        if let Figures::Link(row) = &self.figures { Some(row) } else { None }
    }
}

/// The results of one run.
pub struct Run {
    /// That of its file, or nothing for the present one.
    pub name: String,
    pub records: Vec<Record>,
}

impl Run {
    /// Reads what `--json` wrote.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MOST_BYTES, ResourceExhausted, "it has over 1 GiB");
            parse(&encoding_rs::UTF_8.decode(&bytes).0)
        };
        let records = read().context(|| format!("cannot read results from {path:?}"))?;
        Ok(Self { name: path.display().to_string(), records })
    }

    pub fn links(&self) -> Vec<LinkRow> {
        self.records.iter().filter_map(Record::link).cloned().collect()
    }
}

fn parse(text: &str) -> Result<Vec<Record>> {
    // `tensorlane launch` labels each line with its rank.
    let text = String::from_iter(
        text.split_inclusive('\n').map(|it| it.strip_prefix("[0] ").unwrap_or(it)),
    );
    ensure!(!text.trim().is_empty(), InvalidArgument, "it is empty");
    let mut records = Vec::new();
    // A file may hold the arrays of several runs, as `>>` leaves them.
    for rows in serde_json::Deserializer::from_str(&text).into_iter::<Vec<Parsed>>() {
        match rows {
            Ok(rows) => records
                .extend(rows.into_iter().map(|it| Record { figures: it.0, comparison: None })),
            Err(cause) if cause.is_eof() => {
                bail!(DataLoss, "it ends early, as that of a run that was cut short does")
            }
            Err(cause) => {
                bail!(InvalidArgument, "it is not what `tensorlane bench --json` prints: {cause}")
            }
        }
    }
    ensure!(!records.is_empty(), InvalidArgument, "it has no rows");
    Ok(records)
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Parsed(Figures);

impl TryFrom<Value> for Parsed {
    type Error = tensorlane_base::Error;

    fn try_from(value: Value) -> Result<Self> {
        let wrong = |cause| error!(InvalidArgument, "{cause}");
        if value["bench"] == Failure::NAME {
            return Failure::deserialize(value).map(|it| Self(Figures::Failure(it))).map_err(wrong);
        }
        let has_fields = value["bench"].is_string() && value["bytes"].is_u64();
        ensure!(
            has_fields,
            InvalidArgument,
            "a row lacks a name in `bench`, or a whole number in `bytes`"
        );
        let (figures, summary, may_be_zero) = if value["bench"] == links::NAME {
            let row = LinkRow::deserialize(value).map_err(wrong)?;
            let may_be_zero = row.error.is_some();
            let summary = row.read;
            (Figures::Link(row), summary, may_be_zero)
        } else {
            let row = Row::deserialize(value).map_err(wrong)?;
            let summary = row.summary;
            (Figures::Timing(row), summary, false)
        };
        ensure!(
            summary.median_us > 0.0 || may_be_zero,
            InvalidArgument,
            "a row's `median_us` is not above 0"
        );
        ensure!(
            summary.spread.is_none_or(|it| it >= 0.0),
            InvalidArgument,
            "a row's `spread` is below 0"
        );
        Ok(Self(figures))
    }
}
