//! Choosing a protocol, from the memory at both ends, the size and what the provider can do.

use tensorlane_memory_registry::Home;
use tensorlane_transport::Capabilities;

use crate::parcel::Offer;
use crate::wire::INLINE_LIMIT;

/// Below this, the messages of the pipelined protocol cost more than they save.
pub const PIPELINE_FROM: usize = 32 << 10;

/// Below this, waiting to hear whether a receiver is waiting costs more than copying for one that is not.
pub const STREAM_FROM: usize = 2 << 20;

/// The kind of memory that a descriptor is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A block of this world's arena.
    Arena,
    /// A caller's contiguous host memory that has been registered.
    Registered,
    /// Any other contiguous host memory.
    Unregistered,
    /// Host memory with gaps.
    Strided,
    /// A GPU's.
    Gpu,
}

impl Memory {
    /// That of contiguous host memory.
    #[inline]
    pub fn of_home(home: Option<Home>) -> Self {
        match home {
            Some(Home::Chunk) => Self::Arena,
            Some(Home::Adopted) => Self::Registered,
            None => Self::Unregistered,
        }
    }

    /// That of a peer's offer. What is offered on the host can always be read as an arena's block can.
    #[inline]
    pub fn of_offer(offer: &Offer) -> Self {
        if offer.is_on_gpu() { Self::Gpu } else { Self::Arena }
    }
}

/// What is known of the destination. Each end chooses its own half of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Nothing, since the sender is choosing.
    Unknown,
    /// The receiver can use the bytes wherever on its host they are.
    AnyHostMemory,
    Memory(Memory),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The bytes ride inside the message.
    Eager,
    /// A one-sided read, straight from the source to the destination.
    Read,
    /// The same, but the end that is choosing copies through a bounce buffer in its arena.
    Bounced,
    /// The receiver uses the sender's bytes in place.
    View,
    /// The sender copies to a bounce buffer, and the receiver copies from that meanwhile.
    Pipelined,
    /// The same in chunks, through a few small buffers, if the receiver is waiting.
    Streamed,
    /// The receiver maps the sender's GPU memory, and its own GPU copies from that.
    CudaIpc,
    /// The sender copies its GPU's memory to its host, in chunks, as the receiver asks for them.
    Staged,
    /// The provider serves the reads straight from the caller's memory, while the caller waits.
    Lent,
}

/// For how long a piece's bytes stay as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// Only until the send returns.
    Send,
    /// Until the caller's call returns. If that fails, its readers must first lose their access.
    Call,
    /// Until the reader lets go of them, however long that takes.
    Counted,
}

/// How to send a piece of a schedule. With `Bounced`, the schedule must copy it into the arena.
#[inline(always)]
pub fn select_piece(
    source: Memory,
    tenure: Tenure,
    len: usize,
    capabilities: Option<&Capabilities>,
) -> Protocol {
    let can = |ability: fn(&Capabilities) -> bool| capabilities.is_some_and(ability);
    match tenure {
        _ if len <= INLINE_LIMIT => Protocol::Eager,
        Tenure::Counted if is_readable(source, capabilities) => Protocol::Read,
        Tenure::Call | Tenure::Counted if can(|it| it.lends_unregistered) => Protocol::Lent,
        // A mapping cannot be taken back from a reader that has stopped.
        Tenure::Call if is_readable(source, capabilities) && can(|it| !it.maps_peer_memory) => {
            Protocol::Read
        }
        _ => Protocol::Bounced,
    }
}

/// `capabilities` are `None` while no provider has connected, which rules out all that needs one.
#[inline(always)]
pub fn select(
    source: Memory,
    target: Target,
    len: usize,
    capabilities: Option<&Capabilities>,
) -> Protocol {
    use Memory::{Arena, Gpu, Registered, Strided, Unregistered};
    let can = |ability: fn(&Capabilities) -> bool| capabilities.is_some_and(ability);
    match (source, target) {
        (Gpu, Target::Unknown) => Protocol::Read,
        (Gpu, Target::Memory(Gpu)) if can(|it| it.maps_peer_memory) => Protocol::CudaIpc,
        (Gpu, Target::Memory(Gpu)) if can(|it| it.reaches_gpu) => Protocol::Read,
        (Gpu, _) => Protocol::Staged,

        (_, Target::Unknown) if len <= INLINE_LIMIT => Protocol::Eager,
        (_, Target::Unknown) if is_readable(source, capabilities) => Protocol::Read,
        (Unregistered, Target::Unknown)
            if capabilities.is_some_and(|it| it.lends_unregistered && len > it.eager_limit)
                && len >= PIPELINE_FROM =>
        {
            Protocol::Lent
        }
        (_, Target::Unknown) if len >= STREAM_FROM && capabilities.is_some() => Protocol::Streamed,
        (_, Target::Unknown) if len >= PIPELINE_FROM && can(|it| it.maps_peer_memory) => {
            Protocol::Pipelined
        }
        (_, Target::Unknown) => Protocol::Bounced,

        (_, Target::AnyHostMemory | Target::Memory(Strided | Gpu))
            if can(|it| it.maps_peer_memory) =>
        {
            Protocol::View
        }
        (_, Target::AnyHostMemory | Target::Memory(Arena | Registered)) => Protocol::Read,
        (_, Target::Memory(Unregistered)) if can(|it| it.reads_into_unregistered) => Protocol::Read,
        (_, Target::Memory(Unregistered | Strided | Gpu)) => Protocol::Bounced,
    }
}

/// Whether a receiver would bounce so much that it does that through a few small buffers.
#[inline]
pub fn is_windowed(destination: Memory, len: usize, capabilities: Option<&Capabilities>) -> bool {
    len >= STREAM_FROM
        && select(Memory::Arena, Target::Memory(destination), len, capabilities)
            == Protocol::Bounced
}

/// Whether a sender's choice needs the provider's capabilities, which take the lock to get.
#[inline(always)]
pub fn depends_on_provider(source: Memory, len: usize) -> bool {
    match source {
        Memory::Registered => true,
        Memory::Unregistered | Memory::Strided => len >= PIPELINE_FROM,
        Memory::Arena | Memory::Gpu => false,
    }
}

/// Whether a peer can read host memory of this kind where it is.
#[inline(always)]
pub fn is_readable(source: Memory, capabilities: Option<&Capabilities>) -> bool {
    source == Memory::Arena
        || (source == Memory::Registered && capabilities.is_some_and(|it| it.serves_private_memory))
}

#[cfg(test)]
mod tests {
    use super::Memory::*;
    use super::Protocol::*;
    use super::*;

    /// With no provider, and on shm, a NIC and tcp.
    fn on_each(source: Memory, target: Target, len: usize) -> [Protocol; 4] {
        let providers =
            [None, Some(Capabilities::SHM), Some(Capabilities::NIC), Some(Capabilities::tcp(1))];
        providers.map(|it| select(source, target, len, it.as_ref()))
    }

    #[test]
    fn a_sender_copies_only_what_its_peer_cannot_read() {
        let sending = |source, len| on_each(source, Target::Unknown, len);
        for source in [Arena, Registered, Unregistered, Strided] {
            assert_eq!(sending(source, INLINE_LIMIT), [Eager; 4]);
        }
        assert_eq!(sending(Gpu, 1), [Read; 4]);
        assert_eq!(sending(Arena, INLINE_LIMIT + 1), [Read; 4]);
        assert_eq!(sending(Registered, PIPELINE_FROM), [Bounced, Pipelined, Read, Read]);
        assert_eq!(sending(Unregistered, PIPELINE_FROM), [Bounced, Pipelined, Bounced, Lent]);
        assert_eq!(sending(Unregistered, PIPELINE_FROM - 1), [Bounced; 4]);
        assert_eq!(sending(Strided, PIPELINE_FROM), [Bounced, Pipelined, Bounced, Bounced]);
        assert_eq!(sending(Unregistered, STREAM_FROM), [Bounced, Streamed, Streamed, Lent]);
        assert_eq!(sending(Strided, STREAM_FROM), [Bounced, Streamed, Streamed, Streamed]);
    }

    #[test]
    fn a_choice_that_does_not_depend_on_the_provider_is_the_same_on_each() {
        for source in [Arena, Registered, Unregistered, Strided, Gpu] {
            for len in [0, INLINE_LIMIT, INLINE_LIMIT + 1, PIPELINE_FROM - 1, PIPELINE_FROM] {
                let chosen = on_each(source, Target::Unknown, len);
                assert!(depends_on_provider(source, len) || chosen == [chosen[0]; 4]);
            }
        }
    }

    #[test]
    fn a_piece_is_read_in_place_only_if_it_outlives_the_readers_access() {
        let providers =
            [None, Some(Capabilities::SHM), Some(Capabilities::NIC), Some(Capabilities::tcp(1))];
        let sending =
            |source, tenure| providers.map(|it| select_piece(source, tenure, 1 << 20, it.as_ref()));
        assert_eq!(sending(Arena, Tenure::Counted), [Read; 4]);
        assert_eq!(sending(Arena, Tenure::Call), [Bounced, Bounced, Read, Lent]);
        assert_eq!(sending(Arena, Tenure::Send), [Bounced; 4]);
        assert_eq!(sending(Registered, Tenure::Counted), [Bounced, Bounced, Read, Read]);
        assert_eq!(sending(Unregistered, Tenure::Call), [Bounced, Bounced, Bounced, Lent]);
    }

    #[test]
    fn a_receiver_bounces_only_where_no_read_can_land() {
        let receiving = |source, memory| on_each(source, Target::Memory(memory), 1 << 20);
        assert_eq!(on_each(Arena, Target::AnyHostMemory, 1 << 20), [Read, View, Read, Read]);
        assert_eq!(receiving(Arena, Registered), [Read; 4]);
        assert_eq!(receiving(Arena, Unregistered), [Bounced, Read, Bounced, Read]);
        assert_eq!(receiving(Arena, Strided), [Bounced, View, Bounced, Bounced]);
        assert_eq!(receiving(Gpu, Gpu), [Staged, CudaIpc, Read, Staged]);
        assert_eq!(receiving(Gpu, Arena), [Staged; 4]);
    }
}
