//! Broadcast and reduce, pipelined through two binary trees of hosts. Units take the trees in turn, and a
//! host that has children in one is a leaf of the other. So none sends or receives more than the tensor.

use std::ops::Range;

use tensorlane_base::Result;

use super::team::{Operands, Team};
use super::wire::Wire;

/// One unit's tree. The root's host has one child, which is the top of a heap of all the others.
#[derive(Clone, Copy)]
struct Tree<'a> {
    team: Team<'a>,
    root_host: usize,
}

impl Tree<'_> {
    /// Turns a distance from the root's host into a place in the heap, which counts from 1, and back.
    fn mirror(self, place: usize) -> usize {
        let hosts = self.team.hosts();
        if self.team.turn.is_multiple_of(2) { place } else { (hosts - place) % hosts }
    }

    fn place(self) -> usize {
        let hosts = self.team.hosts();
        self.mirror((self.team.host() + hosts - self.root_host) % hosts)
    }

    fn owner_at(self, place: usize) -> usize {
        self.team.owner_on(self.root_host + self.mirror(place))
    }

    fn parent(self) -> Option<usize> {
        Some(self.place()).filter(|&place| place > 0).map(|place| self.owner_at(place / 2))
    }

    fn children(self) -> impl Iterator<Item = usize> {
        let place = self.place();
        let end = self.team.hosts().min(2 * place + 2);
        ((2 * place).max(1)..end).map(move |child| self.owner_at(child))
    }
}

/// `root` must be the owner on its host.
pub async fn broadcast<W: Wire>(
    wire: W,
    team: Team<'_>,
    root: usize,
    range: Range<usize>,
) -> Result<()> {
    if let Some(owner) = team.other_owner() {
        return wire.recv_into(owner, range).await;
    }
    let tree = Tree { team, root_host: team.layout.host_of[root] };
    let piece = match tree.parent() {
        Some(parent) => wire.recv_into(parent, range.clone()).await.map(|()| wire.output(range))?,
        None => wire.input(range),
    };
    wire.send(tree.children().chain(team.neighbours()), &piece)
}

pub async fn reduce<W: Wire>(
    wire: W,
    team: Team<'_>,
    root: usize,
    range: Range<usize>,
) -> Result<()> {
    if let Some(owner) = team.other_owner() {
        wire.send([owner], &wire.input(range.clone()))?;
        return if team.me == root { wire.recv_into(owner, range).await } else { Ok(()) };
    }
    let tree = Tree { team, root_host: team.layout.host_of[root] };
    let size = team.layout.size();
    let mut operands = Operands::<W>::new();
    team.collect(wire, wire.input(range.clone()), range.len(), &mut operands).await?;
    for child in tree.children() {
        operands.push(wire.recv(child, range.len()).await?);
    }
    match tree.parent() {
        Some(parent) => wire.send([parent], &wire.fold(&operands, None)?),
        None if team.me == root => wire.fold_into(range.start, &operands, size),
        None => wire.send([root], &wire.fold(&operands, Some(size))?),
    }
}
