//! What a schedule can do.

use std::ops::Range;

use tensorlane_base::Result;

/// One strand's means to move and combine elements. Ranges and lengths count elements, and members are
/// named by their places in the group. A strand's messages to one member arrive in order.
pub trait Wire: Copy {
    /// Some elements, or some members' partial result for them, wherever those are.
    type Piece: Clone;

    /// The same call, for another strand.
    fn on_strand(self, strand: u8) -> Self;

    /// Some of the input. It may be read where it is until the call ends, so if the call is in place, that
    /// part of the output may be written only with what has come of a reader's use of it.
    fn input(self, range: Range<usize>) -> Self::Piece;

    /// The same without that rule.
    fn overwritten_input(self, range: Range<usize>) -> Self::Piece;

    /// Some of the output, which has been written and will not be again.
    fn output(self, range: Range<usize>) -> Self::Piece;

    /// Some of a piece.
    fn slice(self, piece: &Self::Piece, range: Range<usize>) -> Self::Piece;

    /// The pieces one after another.
    fn concat(self, pieces: &[Self::Piece]) -> Result<Self::Piece>;

    /// Combines pieces of one length in order. It gives a partial result, or the final one if `members`
    /// is the count of all that have gone into it.
    fn fold(self, operands: &[Self::Piece], members: Option<usize>) -> Result<Self::Piece>;

    /// Writes the final result of the same to the output.
    fn fold_into(self, at: usize, operands: &[Self::Piece], members: usize) -> Result<()>;

    /// Copies a piece to the output.
    fn store(self, at: usize, piece: &Self::Piece) -> Result<()>;

    /// Fills some of the output with zeros.
    fn clear(self, range: Range<usize>) -> Result<()>;

    /// Sends a piece to each of some other members. It never waits.
    fn send(self, to: impl IntoIterator<Item = usize>, piece: &Self::Piece) -> Result<()>;

    /// The next piece from a member, which must have `len` elements.
    async fn recv(self, from: usize, len: usize) -> Result<Self::Piece>;

    /// The same, into the output.
    async fn recv_into(self, from: usize, range: Range<usize>) -> Result<()>;

    /// Ends a round, and waits until what was sent before this round has been taken. Only this bounds a
    /// member's scratch memory.
    async fn settle(self) -> Result<()>;

    /// Greets each member that has been sent nothing yet, and waits to have heard from all.
    async fn greet(self) -> Result<()>;
}
