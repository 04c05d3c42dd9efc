//! What rank 0 keeps of a run: its rows, how they compare with a baseline, and what has failed.

mod baseline;
pub mod csv;
mod printer;
mod record;
mod row;
pub mod table;

use tensorlane_base::{Result, complain, ensure, list_first};

pub use self::baseline::Baseline;
pub use self::printer::{Format, Printer};
use self::record::Failure;
pub use self::record::{Comparison, Figures, Record, Run};
pub use self::row::{Binding, Row};
use super::sizes;
use crate::links::{LinkRow, summary};
use crate::output::plain;
use crate::progress;

/// Any more are only counted.
const MOST_FINDINGS: usize = 20;

/// The other ranks have one too, which stays empty.
pub struct Results {
    pub printer: Printer,
    pub run: Run,
    pub baseline: Option<Baseline>,
    /// What could not be measured, and why. Each fails the run.
    failures: Vec<String>,
    /// What was left out, and why.
    pub notes: Vec<String>,
    regressions: Vec<String>,
}

impl Results {
    pub fn new(format: Format, baseline: Option<Baseline>) -> Self {
        Self {
            printer: Printer::new(format),
            run: Run { name: String::new(), records: Vec::new() },
            baseline,
            failures: Vec::new(),
            notes: Vec::new(),
            regressions: Vec::new(),
        }
    }

    /// Fails if there is a baseline, and it has none of these rows, or no links though they are wanted.
    pub fn check_baseline_has(&self, planned: &[Row], wants_links: bool) -> Result<()> {
        let Some(baseline) = &self.baseline else { return Ok(()) };
        let has_links = baseline.run.records.iter().any(|it| it.link().is_some());
        ensure!(
            has_links || !wants_links,
            InvalidArgument,
            "the baseline {:?} has no links",
            baseline.run.name
        );
        let Some(first) = planned.first() else { return Ok(()) };
        let describe =
            |it: &Row| format!("{}{} at {}", it.bench, it.variant(), sizes::label(it.bytes));
        let theirs = baseline.run.records[0].timing().map_or("a link".into(), describe);
        ensure!(
            planned.iter().any(|it| baseline.counterpart(it).is_some()),
            InvalidArgument,
            "the baseline {:?} has no row like {}; its first is {}",
            baseline.run.name,
            describe(first),
            plain(&theirs)
        );
        Ok(())
    }

    pub fn has_regressed(&self, row: &Row) -> bool {
        self.baseline.as_ref().and_then(|it| it.compare_timing(row)).is_some_and(|it| it.regressed)
    }

    pub fn link_has_regressed(&self, link: &LinkRow) -> bool {
        self.baseline.as_ref().and_then(|it| it.compare_link(link)).is_some_and(|it| it.regressed)
    }

    pub fn has_regressions(&self) -> bool {
        !self.regressions.is_empty()
    }

    /// Another program's row is compared, but is not ours to fail.
    pub fn add(&mut self, row: Row) -> Result<()> {
        let comparison = self.baseline.as_ref().and_then(|it| it.compare_timing(&row));
        let comparison = comparison
            .map(|it| Comparison { regressed: it.regressed && row.program.is_none(), ..it });
        let what = format!("{} at {}", row.title(), sizes::label(row.bytes));
        self.push(Record { figures: Figures::Timing(row), comparison }, what)
    }

    pub fn add_links(&mut self, links: Vec<LinkRow>) -> Result<()> {
        if links.is_empty() {
            return Ok(());
        }
        self.printer.paragraph(&summary::tables(&links))?;
        for link in links {
            let comparison = self.baseline.as_ref().and_then(|it| it.compare_link(&link));
            let [owner, reader] = link.ends();
            let what = format!("the link from {owner} to {reader}");
            self.push(Record { figures: Figures::Link(link), comparison }, what)?;
        }
        Ok(())
    }

    fn push(&mut self, record: Record, what: String) -> Result<()> {
        if let Some(Comparison { baseline_ratio, allowed_ratio, regressed: true }) =
            record.comparison
        {
            self.regressions.push(format!(
                "regression: {what} takes {baseline_ratio:.2} times as long as in the baseline, and up to \
                 {allowed_ratio:.2} is allowed"
            ));
        }
        self.printer.record(&record, self.baseline.is_some())?;
        self.run.records.push(record);
        Ok(())
    }

    /// Notes a size that would take too long. That is a regression if the baseline did it in a quarter of
    /// that time.
    pub fn skip(&mut self, planned: &Row, seconds: f64) {
        let what = format!("{} at {}", planned.title(), sizes::label(planned.bytes));
        let earlier = self.baseline.as_ref().and_then(|it| it.counterpart(planned));
        if earlier.is_some_and(|it| it.summary.median_us < seconds * 1e6 / 4.0) {
            self.regressions.push(format!("regression: {what} has become too slow to measure"));
        }
        self.note(format!("{what} is left out, since one would take about {seconds:.0} s; raise --time to measure it"));
    }

    pub fn fail(&mut self, error: String) -> Result<()> {
        let figures = Figures::Failure(Failure::new(error.clone()));
        self.failures.push(error);
        self.printer.record(&Record { figures, comparison: None }, false)
    }

    pub fn note(&mut self, note: String) {
        progress::clear();
        complain(plain(&note));
        self.notes.push(note);
    }

    /// Each thing that is wrong, in a line.
    pub fn findings(&self) -> Vec<String> {
        let mut lines =
            Vec::from_iter(summary::causes(&self.run.links()).into_iter().map(|it| it.text));
        lines.extend(self.failures.iter().map(|it| format!("failed: {it}")));
        lines.extend(self.regressions.iter().take(MOST_FINDINGS).cloned());
        if self.regressions.len() > MOST_FINDINGS {
            lines.push(format!("and {} more regressions", self.regressions.len() - MOST_FINDINGS));
        }
        lines
    }

    /// What has been checked, in one line: as an error if anything is wrong.
    pub fn verdict(&self) -> Result<String, String> {
        if self.run.records.is_empty() && self.failures.is_empty() {
            return Err("nothing was measured".into());
        }
        let links = self.run.links();
        let compared = self.run.records.iter().filter(|it| it.comparison.is_some()).count();
        let is_uncompared = self.baseline.is_some() && compared == 0 && !self.has_regressions();
        let has_slow_links = links.iter().any(|it| it.slow);
        let judges_links = has_slow_links || (!links.is_empty() && !self.has_regressions());
        let mut parts = Vec::from_iter(judges_links.then(|| summary::verdict(&links)));
        parts.extend(self.baseline.as_ref().map(|baseline| match self.regressions.len() {
            0 if is_uncompared => {
                format!("no row has a counterpart in the baseline {:?}", baseline.run.name)
            }
            0 if compared == 1 => "no regression in the one row that the baseline has too".into(),
            0 => format!("no regression in the {compared} rows that the baseline has too"),
            1 => "1 row is slower than in the baseline".into(),
            count => format!("{count} rows are slower than in the baseline"),
        }));
        parts.extend(match self.failures.len() {
            0 => None,
            1 => Some("1 check has failed".into()),
            count => Some(format!("{count} checks have failed")),
        });
        let has_faults = has_slow_links || self.has_regressions() || !self.failures.is_empty();
        let line = list_first(parts, usize::MAX);
        if has_faults || is_uncompared { Err(line) } else { Ok(line) }
    }
}
