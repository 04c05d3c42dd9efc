//! Choosing an algorithm and its pieces, from the size of a call and the shape of its group. Every member
//! comes to the same choice.

use std::ops::Range;

use super::blocks::Blocks;
use super::doubling;
use crate::layout::Layout;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A fast network moves about so many bytes in the time of one message's latency.
const LATENCY: usize = 24 * KIB;
/// A piece that is smaller costs more to send than to move.
const LEAST_PIECE: usize = 4 * KIB;
/// With the sum that it becomes, a piece this large stays in a core's cache.
const PIECE_IN_MEMORY: usize = 128 * KIB;
/// Over a network a piece costs a round trip, and perhaps system calls.
const PIECE_ON_NETWORK: usize = MIB;
/// The most in one round of all a member's strands. Each has at most two rounds on offer.
const WINDOW: usize = 4 * MIB;
/// A call that sends no more than this need not wait for its readers.
const UNPACED: usize = MIB;

/// How many hosts swap in a round of the opening.
pub const OPENING_RADIX: usize = 4;

/// What goes where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    AllReduce,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
}

impl Pattern {
    #[inline]
    pub fn is_reducing(self) -> bool {
        use Pattern::*;
        matches!(self, AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan)
    }

    /// Whether each member is sent its own block of an input, and not all of that.
    #[inline]
    pub fn sends_blocks(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::AllToAll)
    }

    /// Whether an output has a block from each member.
    #[inline]
    pub fn receives_blocks(self) -> bool {
        matches!(self, Self::AllGather | Self::Gather | Self::AllToAll)
    }
}

/// The elements that a call moves.
#[derive(Clone, Copy)]
pub struct Traffic<'a> {
    pub pattern: Pattern,
    pub root: usize,
    /// The bytes in an element.
    pub width: usize,
    /// The elements of the tensor that has `blocks`, or else of every member's.
    pub len: usize,
    /// The members' blocks of the input, or of the output if that alone has any.
    pub blocks: Blocks<'a>,
    /// Those of the output, in an all-to-all whose members know only their own.
    pub uneven: Option<Blocks<'a>>,
}

impl Traffic<'_> {
    /// `len` elements, in equal blocks among `members` if the pattern has blocks.
    #[inline]
    pub fn even(pattern: Pattern, root: usize, width: usize, len: usize, members: usize) -> Self {
        Self { pattern, root, width, len, blocks: Blocks::Even(len, members), uneven: None }
    }

    #[inline(always)]
    fn has_pair(&self, from: usize, to: usize) -> bool {
        match self.pattern {
            Pattern::Reduce | Pattern::Gather => to == self.root,
            Pattern::Broadcast => from == self.root && to != from,
            Pattern::Scatter => from == self.root,
            Pattern::Scan => from <= to,
            Pattern::ExclusiveScan => from < to,
            _ => true,
        }
    }

    /// How many of the `members` a reduction combines for `to`.
    pub fn operands(&self, to: usize, members: usize) -> usize {
        match self.pattern {
            Pattern::Scan => to + 1,
            Pattern::ExclusiveScan => to,
            _ => members,
        }
    }

    /// What `to` needs of the input of this member, which is `from`.
    #[inline(always)]
    pub fn sent(&self, from: usize, to: usize) -> Range<usize> {
        match self.pattern {
            _ if !self.has_pair(from, to) => 0..0,
            pattern if pattern.sends_blocks() => self.blocks.of(to),
            pattern if pattern.receives_blocks() => 0..self.blocks.of(from).len(),
            _ => 0..self.len,
        }
    }

    /// Where that goes in the output of this member, which is `to`.
    #[inline(always)]
    pub fn received(&self, from: usize, to: usize) -> Range<usize> {
        match self.pattern {
            _ if !self.has_pair(from, to) => 0..0,
            pattern if pattern.receives_blocks() => self.uneven.unwrap_or(self.blocks).of(from),
            pattern if pattern.sends_blocks() => 0..self.blocks.of(to).len(),
            _ => 0..self.len,
        }
    }
}

/// How a call's elements move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// There is only the opening, which may carry a very small all-reduce.
    Opening,
    Exchange,
    Doubling,
    Halving,
    Ring,
    Tree,
    Chain,
    Binomial,
    Bruck,
    Pairwise,
}

/// One member's work in one call.
pub struct Plan<'a> {
    pub layout: &'a Layout,
    pub me: usize,
    pub traffic: Traffic<'a>,
    pub algorithm: Algorithm,
    /// The elements in a unit, or in its piece of each block.
    pub piece: usize,
    pub units: usize,
    pub strands: usize,
    /// Whether a member must wait for its readers, to bound its scratch memory.
    pub is_paced: bool,
}

/// An algorithm, the most bytes in its pieces, and the most strands.
type Choice = (Algorithm, usize, usize);

/// Whether each member sends each other one piece, in a call whose longest block has so many bytes.
#[inline(always)]
pub fn suits_exchange(layout: &Layout, pattern: Pattern, block: usize) -> bool {
    let size = layout.size();
    // The most blocks that cross one host's link, or that one member copies.
    let blocks = || match pattern {
        Pattern::Gather | Pattern::Scatter | Pattern::Broadcast | Pattern::Reduce => size - 1,
        _ => (size - 1).max(layout.widest * (size - layout.widest)),
    };
    match size {
        1 => true,
        2 if layout.has_network => block <= 64 * KIB,
        2 => block <= PIECE_IN_MEMORY,
        _ => layout.is_clique() && block.saturating_mul(blocks()) <= 16 * KIB,
    }
}

impl<'a> Plan<'a> {
    #[inline]
    pub fn new(layout: &'a Layout, me: usize, traffic: Traffic<'a>) -> Self {
        let Traffic { pattern, width, len, .. } = traffic;
        let has_blocks = pattern.sends_blocks() || pattern.receives_blocks();
        let longest = if has_blocks { traffic.blocks.longest() } else { len };
        let job = Job { layout, bytes: len * width, block: longest * width };
        let (algorithm, bytes, strands) = match traffic.uneven {
            // Members know only their own sizes, and yet must choose alike.
            Some(_) => Job { layout, bytes: usize::MAX, block: usize::MAX }.pairwise(usize::MAX),
            None => job.choose(pattern),
        };
        // Pieces start on cache lines.
        let piece = bytes.max(1).next_multiple_of(64) / width;
        let rows = longest.div_ceil(piece);
        let (piece, units) = match algorithm {
            Algorithm::Opening => (len, 0),
            Algorithm::Halving | Algorithm::Ring if has_blocks => (piece, rows * layout.widest),
            Algorithm::Pairwise => (piece, strands),
            _ => (piece, rows),
        };
        let is_paced = job.bytes > UNPACED;
        Self { layout, me, traffic, algorithm, piece, units, strands: strands.min(units), is_paced }
    }
}

/// The sizes that a choice rests on.
struct Job<'a> {
    layout: &'a Layout,
    bytes: usize,
    /// The bytes in the longest block, or in the tensor if it has no blocks.
    block: usize,
}

fn rounds(count: usize) -> usize {
    count.next_power_of_two().ilog2() as usize
}

impl Job<'_> {
    #[inline]
    fn choose(&self, pattern: Pattern) -> Choice {
        match pattern {
            _ if self.bytes == 0 => (Algorithm::Opening, 0, 0),
            _ if suits_exchange(self.layout, pattern, self.block) => {
                (Algorithm::Exchange, self.block, 1)
            }
            Pattern::AllReduce => self.all_reduce(),
            Pattern::ReduceScatter | Pattern::AllGather => self.reduce_scatter(),
            Pattern::Broadcast | Pattern::Reduce => self.tree(pattern),
            Pattern::Scan | Pattern::ExclusiveScan => self.scan(),
            Pattern::Gather | Pattern::Scatter => self.gather(),
            Pattern::AllToAll => self.all_to_all(),
        }
    }

    /// Several threads can share the work on a larger one.
    fn piece_in_memory(&self) -> usize {
        if self.layout.has_spare_cores && self.bytes > WINDOW { MIB } else { PIECE_IN_MEMORY }
    }

    /// A piece and a count of strands that give each of a host's members a share of `bytes`, and keep the
    /// wire busy while they copy.
    fn spread(&self, bytes: usize, lanes: usize) -> (usize, usize) {
        let layout = self.layout;
        let depth = if layout.hosts.len() == 1 { 2 } else { (32 / layout.widest).min(4) };
        let strands = layout.widest * depth;
        let (least, most) = match (layout.has_network, layout.widest) {
            (false, _) => (4 * LEAST_PIECE, self.piece_in_memory().min(WINDOW / strands)),
            // A member with no neighbours has no copies to overlap.
            (true, 1) => (PIECE_ON_NETWORK / 2, PIECE_ON_NETWORK),
            (true, _) => (LEAST_PIECE, WINDOW / strands),
        };
        let each = bytes.div_ceil(lanes);
        (each.div_ceil(depth).max(least).min(each.max(LEAST_PIECE / 8)).min(most), strands)
    }

    fn all_reduce(&self) -> Choice {
        let Self { layout, bytes, .. } = *self;
        let hosts = layout.hosts.len();
        if layout.size() == 2 && !layout.has_network {
            return (Algorithm::Exchange, bytes.div_ceil(2).min(self.piece_in_memory()), 2);
        }
        if !layout.is_clique() && bytes <= KIB {
            return (Algorithm::Opening, 0, 0);
        }
        let (piece, strands) = self.spread(bytes, layout.widest);
        let core = doubling::core(hosts, 2);
        let by_doubling = (rounds(core) + 2 * usize::from(core < hosts)) * (LATENCY + bytes);
        let by_halving = 2 * (rounds(hosts) * LATENCY + bytes - bytes / hosts);
        if hosts > 1 && by_doubling <= by_halving && bytes <= 4 * LATENCY {
            (Algorithm::Doubling, piece, strands)
        } else if hosts <= 2 || bytes / hosts >= 8 * LATENCY {
            let (share, strands) = self.spread(bytes.div_ceil(hosts), layout.widest);
            (Algorithm::Ring, share * hosts, strands)
        } else if hosts > 512 {
            // So many hosts drift apart, and two then send to one at once. Small pieces fill the gaps.
            let strands = strands.max(16usize.next_multiple_of(layout.widest));
            (Algorithm::Halving, piece.min(WINDOW / strands), strands)
        } else {
            (Algorithm::Halving, piece, strands)
        }
    }

    /// An all-gather is the same in reverse.
    fn reduce_scatter(&self) -> Choice {
        let Self { layout, bytes, block } = *self;
        let hosts = layout.hosts.len();
        if hosts <= 3 || (bytes > WINDOW && bytes / hosts >= 4 * LATENCY) {
            let (piece, strands) = self.spread(block, 1);
            (Algorithm::Ring, piece, strands)
        } else {
            let (piece, strands) = self.spread(block * hosts, 1);
            (Algorithm::Halving, piece.div_ceil(hosts), strands)
        }
    }

    fn tree(&self, pattern: Pattern) -> Choice {
        let Self { layout, bytes, .. } = *self;
        let hosts = layout.hosts.len();
        let lanes = if pattern == Pattern::Reduce && layout.widest > 2 { layout.widest } else { 1 };
        if hosts == 1 || layout.size() == 2 {
            let (piece, strands) = self.spread(bytes, lanes);
            return (Algorithm::Tree, piece, strands);
        }
        // Each level of the tree adds the time of two pieces, and each piece that of a message.
        let piece = (bytes * (LATENCY / 8) / rounds(hosts)).isqrt();
        let strands = (2 * layout.widest).max(16);
        let share = bytes.div_ceil(lanes).max(LEAST_PIECE / 8);
        (Algorithm::Tree, piece.clamp(LEAST_PIECE, WINDOW / strands).min(share), strands)
    }

    fn scan(&self) -> Choice {
        let Self { layout, bytes, .. } = *self;
        let size = layout.size();
        let hosts = layout.hosts.len();
        // A hop within a host takes about a sixth of one between hosts.
        let hops = hosts - 1 + (size - hosts) / 6;
        let piece = (bytes * (LATENCY / 8) / size).isqrt().clamp(LEAST_PIECE, 64 * KIB);
        let by_chain = hops * LATENCY + (size - 2) * piece.min(bytes) + bytes;
        let sharing = if hosts > 1 { layout.widest } else { 1 };
        let by_doubling =
            rounds(hosts) * (LATENCY + sharing * bytes) + rounds(layout.widest) * bytes;
        match by_chain < by_doubling {
            true => (Algorithm::Chain, piece, 16),
            false => (Algorithm::Doubling, PIECE_ON_NETWORK / 8, 4),
        }
    }

    /// A scatter is the same in reverse.
    fn gather(&self) -> Choice {
        let size = self.layout.size();
        match self.layout.is_clique() || self.block >= LEAST_PIECE / 2 {
            true => self.pairwise(self.block),
            false => (Algorithm::Binomial, PIECE_ON_NETWORK / size, 4),
        }
    }

    fn all_to_all(&self) -> Choice {
        let Self { layout, bytes, block } = *self;
        let size = layout.size();
        let by_bruck = rounds(size) * (LATENCY + layout.widest * bytes / 2);
        let by_pairs = LATENCY + size * (LATENCY / 8).max(layout.widest * block);
        match by_bruck < by_pairs && bytes <= PIECE_ON_NETWORK {
            true => (Algorithm::Bruck, block, 1),
            false => self.pairwise(block),
        }
    }

    fn pairwise(&self, block: usize) -> Choice {
        let layout = self.layout;
        let strands = (2 * (layout.size() - 1)).clamp(1, 32);
        let most = if layout.has_network { PIECE_ON_NETWORK } else { self.piece_in_memory() };
        (Algorithm::Pairwise, block.min(most).min(WINDOW / strands), strands)
    }
}
