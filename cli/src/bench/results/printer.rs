//! Prints rows as they come, so that a run that is cut short leaves what it had measured.

use serde_json::json;
use tensorlane_base::{Result, complain};

use super::record::{Record, Run};
use super::row::Row;
use super::{csv, table};
use crate::links::summary;
use crate::output::{self, plain};
use crate::progress;

pub enum Format {
    Table,
    Json,
    /// With these columns.
    Csv(Vec<&'static str>),
}

pub struct Printer {
    format: Format,
    has_printed: bool,
    /// The last row of the table that is being printed.
    last: Option<Row>,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, has_printed: false, last: None }
    }

    /// A table has no line for a link, since links are summed up.
    pub fn record(&mut self, record: &Record, has_baseline: bool) -> Result<()> {
        progress::clear();
        let is_first = !self.has_printed;
        let text = match (&self.format, record.timing()) {
            (Format::Json, _) => {
                let row = serde_json::to_string(record).map_err(std::io::Error::from)?;
                format!("{} {row}", if is_first { '[' } else { ',' })
            }
            (Format::Csv(columns), _) => {
                let heading = if is_first { columns.join(",") + "\n" } else { String::new() };
                heading + &csv::line(columns, &json!(record))?
            }
            (Format::Table, Some(row)) => {
                let cells = table::cells(row, record.comparison, has_baseline);
                let mut lines = Vec::new();
                if !self
                    .last
                    .replace(row.clone())
                    .is_some_and(|it| table::belong_together(&it, row))
                {
                    lines.extend((!is_first).then(String::new));
                    lines.extend(
                        [row.title(), row.setting()].into_iter().filter(|it| !it.is_empty()),
                    );
                    lines.push(table::line(&cells, |it| it.heading));
                }
                lines.push(table::line(&cells, |it| &it.text));
                Vec::from_iter(lines.iter().map(|it| plain(it))).join("\n")
            }
            (Format::Table, None) => return Ok(()),
        };
        self.has_printed = true;
        output::print(text)
    }

    /// Prints a stored run that is not the one being judged.
    pub fn other_run(&mut self, run: &Run) -> Result<()> {
        self.paragraph(&format!("{}:\n{}", plain(&run.name), summary::tables(&run.links())))?;
        run.records.iter().try_for_each(|record| self.record(record, false))
    }

    /// Prints a paragraph, if the output is for people. It must be free of others' control characters.
    pub fn paragraph(&mut self, text: &str) -> Result<()> {
        progress::clear();
        if !matches!(self.format, Format::Table) {
            return Ok(());
        }
        self.last = None;
        let gap = if std::mem::replace(&mut self.has_printed, true) { "\n" } else { "" };
        output::print(format_args!("{gap}{}", text.trim_end()))
    }

    /// Prints findings after a table, or else on standard error.
    pub fn findings(&mut self, lines: &[String]) -> Result<()> {
        let lines = Vec::from_iter(lines.iter().map(|it| plain(it)));
        match self.format {
            Format::Table if !lines.is_empty() => return self.paragraph(&lines.join("\n")),
            _ => lines.iter().for_each(complain),
        }
        Ok(())
    }

    /// Whether any row has been printed.
    pub fn has_printed(&self) -> bool {
        self.has_printed
    }

    /// Ends the array of JSON, if one has begun.
    pub fn finish(&mut self) -> Result<()> {
        progress::clear();
        match self.format {
            Format::Json if self.has_printed => output::print("]"),
            _ => Ok(()),
        }
    }
}
