//! A call's input and output, as its schedule reads and writes them and lends them to the wire.
//!
//! Both are reached through pointers, since peers and devices use some parts while we use others. The
//! schedules' rules, in [`Wire`](crate::algorithms::Wire), keep those parts apart.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use tensorlane_base::Result;
use tensorlane_memory_registry::{Arena, HostArray, HostArrayMut};
use tensorlane_rendezvous_rdma::{Memory, Tenure};
use tensorlane_tensor::{Allocator, Buffer, BufferMut, OrHeap, Place, copy_bytes};
use tensorlane_transport::copy_piece;

/// Reading less than this where it lies saves less than the wait for its release costs.
pub const LENT_FROM: usize = 32 << 10;

/// An input, an output, or both.
pub struct Side<'a> {
    elements: Elements<'a>,
    /// The same bytes, if they are registered.
    registered: Option<Buffer>,
    pub memory: Memory,
    pub tenure: Tenure,
    /// Whether the caller may write to it once the call has returned, so that its readers must have finished.
    pub is_mutable: bool,
}

enum Elements<'a> {
    Contiguous(NonNull<[u8]>),
    Strided(&'a HostArray<'a>),
    StridedMut(HostArrayMut<'a>),
}

impl<'a> Side<'a> {
    #[inline]
    fn borrowed(elements: Elements<'a>) -> Self {
        let memory = Memory::Unregistered;
        Self { elements, registered: None, memory, tenure: Tenure::Call, is_mutable: true }
    }

    pub fn empty() -> Self {
        Self::borrowed(Elements::Contiguous(NonNull::from(&mut [][..])))
    }

    /// An input that nothing will ever write.
    #[inline]
    pub fn frozen(arena: &Arena, buffer: &'a Buffer) -> Self {
        let side = Self::borrowed(Elements::Contiguous(NonNull::from(&**buffer)));
        match buffer.place() {
            Some(_) => Self { is_mutable: false, ..side.with_holder(arena, buffer.clone(), true) },
            None => side,
        }
    }

    /// A caller's input.
    #[inline]
    pub fn of_array(array: &'a HostArray<'a>) -> Self {
        Self::borrowed(array.as_ptr().map_or(Elements::Strided(array), Elements::Contiguous))
    }

    /// A caller's output.
    #[inline]
    pub fn of_array_mut(array: HostArrayMut<'a>) -> Self {
        Self::borrowed(match array.as_ptr() {
            Some(bytes) => Elements::Contiguous(bytes),
            None => Elements::StridedMut(array),
        })
    }

    /// Says that `holder` is the same bytes. If it `is_counted`, they can be left to it.
    #[inline]
    pub fn with_holder(self, arena: &Arena, holder: Buffer, is_counted: bool) -> Self {
        let memory = Memory::of_home(arena.home(holder.place()));
        let is_registered = memory != Memory::Unregistered;
        let tenure = if is_counted && is_registered { Tenure::Counted } else { Tenure::Call };
        Self { registered: is_registered.then_some(holder), memory, tenure, ..self }
    }

    /// Its bytes, if they are contiguous.
    #[inline]
    pub fn as_ptr(&self) -> Option<NonNull<[u8]>> {
        if let Elements::Contiguous(bytes) = self.elements { Some(bytes) } else { None }
    }

    /// Some of them.
    #[inline]
    pub fn part(&self, range: Range<usize>) -> Option<NonNull<[u8]>> {
        let bytes = self.as_ptr()?;
        assert!(range.start <= range.end && range.end <= bytes.len());
        // SAFETY: the range lies within the bytes.
        let start = unsafe { bytes.cast::<u8>().add(range.start) };
        Some(NonNull::slice_from_raw_parts(start, range.len()))
    }

    /// Fills `into` from byte `start`.
    pub fn read(&self, start: usize, into: &mut [u8]) {
        match &self.elements {
            Elements::Strided(array) => array.pack_part(start, into),
            Elements::StridedMut(array) => array.pack_part(start, into),
            Elements::Contiguous(_) => {
                let part = self.part(start..start + into.len()).expect("it is contiguous");
                // SAFETY: a schedule reads nothing that is being written, and `into` is scratch memory.
                copy_bytes(into, unsafe { part.as_ref() });
            }
        }
    }

    /// Overwrites an output from byte `start` with bytes that are elsewhere.
    #[inline]
    pub fn write(&self, start: usize, from: &[u8]) {
        match &self.elements {
            Elements::Strided(_) => unreachable!("only an output is written"),
            // SAFETY: one thread at a time runs a call, and nothing refers to a strided array's bytes.
            Elements::StridedMut(array) => unsafe { array.unpack_shared(start, from) },
            Elements::Contiguous(all) => {
                let mut part = self.part(start..start + from.len()).expect("it is contiguous");
                // SAFETY: an output is writable, and a schedule writes nothing that is being read.
                copy_piece(unsafe { part.as_mut() }, from, all.len());
            }
        }
    }

    /// Contiguous bytes as a buffer, for a provider to read.
    ///
    /// # Safety
    ///
    /// Unless the side's tenure is `Counted`, the buffer must not be used after the call has returned.
    #[inline]
    pub unsafe fn lend(&self, range: Range<usize>) -> Buffer {
        match &self.registered {
            Some(frozen) if !self.is_mutable => frozen.slice(range).expect("it has been checked"),
            _ => Buffer::new(self.window(range, false)),
        }
    }

    /// An output's contiguous bytes as a buffer, for a read to land in.
    ///
    /// # Safety
    ///
    /// As for `lend`, and nothing else may use those bytes until the buffer has come back.
    pub unsafe fn lend_mut(&self, range: Range<usize>) -> BufferMut {
        BufferMut::owning(self.window(range, true))
    }

    fn window(&self, range: Range<usize>, is_writable: bool) -> Window {
        let place = self.registered.as_ref().and_then(Buffer::place);
        let place = place.map(|it| Place { offset: it.offset + range.start, ..it });
        let bytes = self.part(range).expect("it is contiguous");
        Window { bytes, place, is_writable, _holder: self.registered.clone() }
    }
}

/// An output that the call owns. One that is large can be left to a peer or a read that will not let go.
pub enum OwnedOutput {
    Small(BufferMut),
    Large(NonNull<[u8]>, Buffer),
}

impl OwnedOutput {
    #[inline]
    pub fn new(mut buffer: BufferMut) -> Self {
        match buffer.len() < LENT_FROM {
            true => Self::Small(buffer),
            false => Self::Large(NonNull::from(&mut *buffer), buffer.freeze()),
        }
    }

    #[inline]
    pub fn side(&mut self, arena: &Arena) -> Side<'_> {
        match self {
            Self::Small(buffer) => {
                Side::borrowed(Elements::Contiguous(NonNull::from(&mut **buffer)))
            }
            Self::Large(bytes, holder) => {
                let side = Side::borrowed(Elements::Contiguous(*bytes));
                side.with_holder(arena, holder.clone(), true)
            }
        }
    }

    /// The buffer, or another of its size if something else still has some of it. That is a copy only
    /// if the call `has_succeeded`, and so has no read under way.
    #[inline]
    pub fn finish(self, memory: &dyn Allocator, has_succeeded: bool) -> Result<BufferMut> {
        match self {
            Self::Small(buffer) => Ok(buffer),
            Self::Large(_, holder) => holder.thaw().or_else(|held| match has_succeeded {
                true => BufferMut::copy_of(&OrHeap(memory), &held),
                false => OrHeap(memory).allocate(held.len()),
            }),
        }
    }
}

/// Some of a side, for the wire.
struct Window {
    bytes: NonNull<[u8]>,
    place: Option<Place>,
    is_writable: bool,
    _holder: Option<Buffer>,
}

// SAFETY: it stands for a reference to plain bytes.
unsafe impl Send for Window {}
// SAFETY: as for `Send`.
unsafe impl Sync for Window {}

// SAFETY: the holder keeps the bytes, or else whoever made the window takes it back before they go. The
// place is the holder's. A schedule uses no bytes that a read may land in, and overwrites none that it has
// lent until their reader has finished with them.
unsafe impl tensorlane_tensor::Memory for Window {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }

    fn place(&self) -> Option<Place> {
        self.place
    }
}

/// A call's memory.
pub struct Sides<'a> {
    input: Input<'a>,
    pub output: Side<'a>,
}

enum Input<'a> {
    Apart(Side<'a>),
    /// It is in the output, from this byte.
    Within(usize),
}

impl<'a> Sides<'a> {
    #[inline]
    pub fn in_place(output: Side<'a>) -> Self {
        Self { input: Input::Within(0), output }
    }

    /// The two may share memory only if the call writes each byte that they share from that very byte.
    #[inline]
    pub fn new(input: Side<'a>, output: Side<'a>) -> Self {
        let within = input.as_ptr().zip(output.as_ptr()).and_then(|(inner, outer)| {
            let start = inner.addr().get().checked_sub(outer.addr().get())?;
            (!inner.is_empty() && start + inner.len() <= outer.len()).then_some(start)
        });
        Self { input: within.map_or(Input::Apart(input), Input::Within), output }
    }

    /// Whether the input is in the output, and from which byte.
    #[inline]
    pub fn input_in_output(&self) -> Option<usize> {
        if let Input::Within(start) = self.input { Some(start) } else { None }
    }

    #[inline]
    pub fn side(&self, is_output: bool) -> &Side<'a> {
        match &self.input {
            Input::Apart(input) if !is_output => input,
            _ => &self.output,
        }
    }
}
