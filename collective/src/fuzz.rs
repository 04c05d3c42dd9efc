//! A member whose peers open a call with anything at all.

use tensorlane_rendezvous_rdma::{Contents, Piece};
use tensorlane_tensor::DType;

use crate::call::{Kind, Operation, Reduce, Signature};
use crate::inbox::{GREETING, Inbox};
use crate::layout::Layout;

const MEMBERS: usize = 3;
const KINDS: [Kind; 5] =
    [Kind::Barrier, Kind::AllReduce, Kind::Reduce, Kind::AllGatherV, Kind::Broadcast];

/// A sender, a strand and a signature.
type Message = [u8; 18];

fn layout() -> Layout {
    Layout::new((0..MEMBERS).collect(), &[(0..MEMBERS).collect()])
}

/// This member's own call.
fn call(kind: u8, elements: u8) -> Signature {
    let kind = KINDS[usize::from(kind) % KINDS.len()];
    let reduce = matches!(kind, Kind::AllReduce | Kind::Reduce).then_some(Reduce::Sum);
    Operation { kind, reduce, root: 1 }.sign(DType::F32, elements.into(), layout().hash, 0)
}

/// `bytes` are this member's kind of call and count of elements, and then the labels of the pieces that
/// come. Says whether they open the call.
pub fn check(bytes: &[u8]) -> bool {
    let [kind, elements, messages @ ..] = bytes else { return false };
    let messages: &[Message] = messages.as_chunks().0;
    let ours = call(*kind, *elements);
    let layout = layout();
    let mut inbox = Inbox::new(&layout, 0, ours);
    for &[from, strand, signature @ ..] in messages {
        let contents = Contents::Here(Default::default());
        inbox.news.pieces.push(Piece { from: from.into(), strand, signature, contents });
        if inbox.sort().is_err() {
            return false;
        }
    }
    for member in 1..MEMBERS {
        while let Ok(Some(piece)) = inbox.take(0, member) {
            assert!(piece.from == member && piece.signature == ours.0);
        }
        let first = messages.iter().find(|it| usize::from(it[0]) == member);
        assert!(!inbox.has_heard_all() || first.is_some_and(|it| it[2..] == ours.0));
    }
    inbox.has_heard_all()
}

/// Each kind of call, opened by greetings and by pieces.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for kind in 0..KINDS.len() as u8 {
        for (elements, strands) in [(0, [GREETING; 2]), (200, [0, GREETING]), (5, [3, 0])] {
            let signature = call(kind, elements).0;
            let labels = [[1, strands[0]], [2, strands[1]], [1, 0]];
            let messages = labels.map(|label| [&label[..], &signature].concat());
            seeds.push([vec![kind, elements], messages.concat()].concat());
        }
    }
    seeds
}
