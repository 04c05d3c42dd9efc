//! What a run computed, what crossed between ranks, and how long it took.

use std::time::Duration;

use serde_json::json;
use tensorlane_base::Result;
use tensorlane_master::Crossing;
use tensorlane_tensor::Tensor;

use super::explain::Explanation;
use crate::output::{self, table};
use crate::values;

pub struct Report {
    pub explanation: Option<Explanation>,
    pub fetches: Vec<(String, Tensor)>,
    pub crossings: Vec<Crossing>,
    pub steps: u64,
    pub first_step: Duration,
    /// The total time of the steps after the first.
    pub later_steps: Duration,
}

impl Report {
    pub fn print(&self, json: bool) -> Result<()> {
        let first = self.first_step.as_secs_f64() * 1e6;
        let mean = (self.steps > 1)
            .then(|| self.later_steps.as_secs_f64() * 1e6 / (self.steps - 1) as f64);
        if json {
            let fetch = |(name, it): &(String, Tensor)| {
                let dtype = it.dtype().name();
                let values = values::to_json(it);
                json!({"name": name, "dtype": dtype, "shape": it.shape(), "values": values})
            };
            let edge = |Crossing { edge, bytes, transport }: &Crossing| json!({"name": edge.name, "from": edge.from, "to": edge.to, "bytes": bytes, "transport": transport});
            let mut report = json!({
                "fetches": self.fetches.iter().map(fetch).collect::<Vec<_>>(),
                "edges": self.crossings.iter().map(edge).collect::<Vec<_>>(),
                "steps": self.steps,
                "first_step_us": first,
                "mean_step_us": mean,
            });
            self.explanation.iter().for_each(|it| it.add_to(&mut report));
            return output::print(report);
        }
        for (name, tensor) in &self.fetches {
            output::print(format_args!("{name}: {tensor:?}\n{}", values::to_text(tensor)))?;
        }
        let edge = |it: &Crossing| {
            let ranks = format!("{} -> {}", it.edge.from, it.edge.to);
            [it.edge.name.clone(), ranks, it.bytes.to_string(), it.transport.clone()]
        };
        output::print(match &self.crossings[..] {
            [] => "no edge crossed between ranks".into(),
            crossings => {
                table(["edge", "ranks", ">bytes", "transport"], crossings.iter().map(edge))
            }
        })?;
        self.explanation.iter().try_for_each(|it| output::print(it.to_text()))?;
        output::print(match mean {
            None => format!("\n1 step in {first:.1} µs"),
            Some(mean) => format!(
                "\n{} steps: the first in {first:.1} µs, then {mean:.1} µs each",
                self.steps
            ),
        })
    }
}
