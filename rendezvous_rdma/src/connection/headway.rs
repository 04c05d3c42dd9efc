//! Noticing that wire after wire connects and then breaks on the same transfer, as when a switch drops
//! only long packets. Connecting again would otherwise go on for ever.

use foldhash::HashSet;
use tensorlane_transport::Read;

#[derive(Default)]
pub struct Headway {
    /// The reads that the last wire left, each with the bytes that it lacked.
    reads: HashSet<(usize, usize)>,
    /// The number of the first message that the last wire had to be sent again.
    message: Option<u64>,
    /// How many wires in a row have brought neither any further.
    fruitless_for_reads: usize,
    fruitless_for_messages: usize,
}

impl Headway {
    pub fn fruitless_wires(&self) -> usize {
        self.fruitless_for_reads.max(self.fruitless_for_messages)
    }

    #[inline]
    pub fn handle_read_ended(&mut self, token: usize) {
        if !self.reads.is_empty() && self.reads.iter().any(|it| it.0 == token) {
            self.reads.clear();
        }
    }

    /// A wire has broken and left these reads.
    pub fn handle_interrupted(&mut self, reads: &[Read]) {
        if reads.is_empty() {
            return;
        }
        let lack =
            |read: &Read| read.segments.iter().map(|it| it.from.len).fold(0, usize::saturating_add);
        let now = HashSet::from_iter(reads.iter().map(|read| (read.token, lack(read))));
        let is_stuck = !self.reads.is_empty() && self.reads.is_subset(&now);
        self.fruitless_for_reads = if is_stuck { self.fruitless_for_reads + 1 } else { 0 };
        self.reads = now;
    }

    /// A new wire begins by sending again from this message, or from none.
    pub fn handle_resumed(&mut self, first_repeat: Option<u64>) {
        let is_stuck = first_repeat.is_some() && first_repeat == self.message;
        self.fruitless_for_messages = if is_stuck { self.fruitless_for_messages + 1 } else { 0 };
        self.message = first_repeat;
        if self.reads.is_empty() {
            self.fruitless_for_reads = 0;
        }
    }
}
