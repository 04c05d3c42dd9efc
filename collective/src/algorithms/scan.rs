//! Scans, in the order of the members.

use std::ops::Range;

use tensorlane_base::Result;

use super::wire::Wire;

/// One member's part in a scan of some elements.
pub struct Scan {
    pub me: usize,
    pub size: usize,
    pub range: Range<usize>,
    /// Whether a member's own elements are left out of its result.
    pub is_exclusive: bool,
}

impl Scan {
    /// Each member adds its own to the result of those before, and passes that on.
    pub async fn by_chain<W: Wire>(self, wire: W) -> Result<()> {
        let mut sum = wire.overwritten_input(self.range.clone());
        let mut before = None;
        if self.me > 0 {
            let theirs = wire.recv(self.me - 1, self.range.len()).await?;
            sum = wire.fold(&[theirs.clone(), sum], None)?;
            before = Some(theirs);
        }
        wire.send((self.me + 1..self.size).take(1), &sum)?;
        self.finish(wire, before, sum)
    }

    /// In each round, a member's sum reaches twice as far back.
    pub async fn by_doubling<W: Wire>(self, wire: W) -> Result<()> {
        let mut sum = wire.overwritten_input(self.range.clone());
        let mut before = None;
        let mut distance = 1;
        while distance < self.size {
            wire.send((self.me + distance..self.size).take(1), &sum)?;
            if let Some(from) = self.me.checked_sub(distance) {
                let theirs = wire.recv(from, self.range.len()).await?;
                sum = wire.fold(&[theirs.clone(), sum], None)?;
                before = match before {
                    Some(nearer) => Some(wire.fold(&[theirs, nearer], None)?),
                    None => self.is_exclusive.then_some(theirs),
                };
            }
            distance *= 2;
        }
        self.finish(wire, before, sum)
    }

    fn finish<W: Wire>(self, wire: W, before: Option<W::Piece>, sum: W::Piece) -> Result<()> {
        match (self.is_exclusive, before) {
            (false, _) => wire.fold_into(self.range.start, &[sum], self.me + 1),
            (true, Some(before)) => wire.fold_into(self.range.start, &[before], self.me),
            (true, None) => wire.clear(self.range),
        }
    }
}
