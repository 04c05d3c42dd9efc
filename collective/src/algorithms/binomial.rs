//! Gather and scatter of small blocks in a large group, on a binomial tree. Its members are in the order
//! of their hosts, so that the rounds with the most messages stay on a host.

use std::ops::Range;

use tensorlane_base::Result;

use super::blocks::{Runs, add, cut, gather_input, store_runs, total};
use super::plan::Plan;
use super::wire::Wire;

/// The tree for piece `row` of every block. Places count from the root.
struct Tree<'a> {
    plan: &'a Plan<'a>,
    row: usize,
    /// The root's index in the layout's order.
    first: usize,
    place: usize,
}

impl<'a> Tree<'a> {
    fn new(plan: &'a Plan<'a>, row: usize) -> Self {
        let order = &plan.layout.order;
        let index_of = |member| order.iter().position(|&it| it == member).unwrap_or(0);
        let first = index_of(plan.traffic.root);
        Self { plan, row, first, place: (index_of(plan.me) + order.len() - first) % order.len() }
    }

    fn member_at(&self, place: usize) -> usize {
        self.plan.layout.order[(self.first + place) % self.plan.layout.size()]
    }

    /// The places at and below `place`.
    fn subtree(&self, place: usize) -> Range<usize> {
        let size = self.plan.layout.size();
        place..if place == 0 { size } else { size.min(place + (1 << place.trailing_zeros())) }
    }

    fn parent(&self) -> Option<usize> {
        (self.place > 0).then(|| self.member_at(self.place & (self.place - 1)))
    }

    /// This member's children, from the nearest.
    fn children(&self) -> impl DoubleEndedIterator<Item = usize> {
        let below = self.subtree(self.place);
        let levels = below.len().next_power_of_two().ilog2();
        (0..levels).map(move |level| below.start + (1 << level))
    }

    /// Where the pieces of some places are in the root's tensor.
    fn runs(&self, places: Range<usize>) -> Runs {
        let mut runs = Runs::new();
        for place in places {
            let block = self.plan.traffic.blocks.of(self.member_at(place));
            add(&mut runs, cut(block, self.plan.piece, self.row));
        }
        runs
    }

    /// This member's piece, in its own block.
    fn own(&self) -> Range<usize> {
        cut(0..self.plan.traffic.blocks.of(self.plan.me).len(), self.plan.piece, self.row)
    }
}

pub async fn gather<W: Wire>(wire: W, plan: &Plan<'_>, row: usize) -> Result<()> {
    let tree = Tree::new(plan, row);
    let mut parts = vec![wire.input(tree.own())];
    for child in tree.children() {
        let len = total(&tree.runs(tree.subtree(child)));
        parts.push(wire.recv(tree.member_at(child), len).await?);
    }
    if let Some(parent) = tree.parent() {
        return wire.send([parent], &wire.concat(&parts)?);
    }
    let places = std::iter::once(0..1).chain(tree.children().map(|child| tree.subtree(child)));
    parts
        .iter()
        .zip(places)
        .try_for_each(|(part, places)| store_runs(wire, part, tree.runs(places)))
}

pub async fn scatter<W: Wire>(wire: W, plan: &Plan<'_>, row: usize) -> Result<()> {
    let tree = Tree::new(plan, row);
    let own = tree.own();
    let Some(parent) = tree.parent() else {
        for child in tree.children().rev() {
            let piece = gather_input(wire, tree.runs(tree.subtree(child)))?;
            wire.send([tree.member_at(child)], &piece)?;
        }
        return wire.store(own.start, &gather_input(wire, tree.runs(0..1))?);
    };
    let mut end = total(&tree.runs(tree.subtree(tree.place)));
    let all = wire.recv(parent, end).await?;
    for child in tree.children().rev() {
        let start = end - total(&tree.runs(tree.subtree(child)));
        wire.send([tree.member_at(child)], &wire.slice(&all, start..end))?;
        end = start;
    }
    wire.store(own.start, &wire.slice(&all, 0..end))
}
